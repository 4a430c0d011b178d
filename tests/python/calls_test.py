"""kiln.run and kiln.describe, on the tensors of several frameworks."""

import subprocess
import sys
import threading
import unittest
from unittest import mock

import numpy as np
import torch
from support import FOLDER, ROOT, Case, configure, main, needs_gpu

import kiln

AXPY = 'fuse fn="function(x, y, a) return a * x + y end"'


class Before1:
    """A framework from before DLPack 1.0."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def arrays():
    return np.random.default_rng(0).standard_normal((3, 5, 8), np.float32)


class Running(Case):
    def test_any_dlpack_tensor_serves(self):
        for wrap in np.asarray, Before1, torch.from_numpy:
            x, y, output = arrays()
            kiln.run(AXPY, x=wrap(x), y=y, a=3, output=wrap(output), absent=None)
            np.testing.assert_allclose(output, 3 * x + y, rtol=1e-5, atol=1e-6)

    def test_numpy_scalars_and_a_stream(self):
        x, y, output = arrays()
        for a in np.float32(0.5), np.int64(3):
            kiln.run(AXPY, stream=0, x=x, y=y, a=a, output=output)
            np.testing.assert_allclose(output, a * x + y, rtol=1e-5, atol=1e-6)

    def test_a_gpus_tensor_picks_the_device_and_is_told_the_stream(self):
        tensor = mock.Mock(__dlpack_device__=lambda: (2, 1), __dlpack__=mock.Mock())
        for stream, told in (None, 1), (0, 1), (0x7000, 0x7000):
            tensor.__dlpack__.return_value = arrays().__dlpack__()
            with self.refuses("x: the DLPack tensor is on cpu:0, but the device is cuda:1"):
                kiln.run("fuse", stream=stream, x=tensor)
            self.assertEqual(tensor.__dlpack__.call_args.kwargs["stream"], told)

    def test_tensors_are_let_go(self):
        x, y, output = arrays()
        before = sys.getrefcount(x)
        kiln.run(AXPY, x=x, y=y, a=0.5, output=output)
        self.assertRaises(TypeError, kiln.run, AXPY, x=x, y="y")
        self.assertEqual(sys.getrefcount(x), before)

    def test_read_only_tensors_are_only_read(self):
        x, y, output = arrays()
        x.flags.writeable = False
        for _ in range(2):
            kiln.run(AXPY, x=x, y=y, a=0, output=output)
            with self.assertRaisesRegex(BufferError, "output is written, but it is read-only"):
                kiln.run(AXPY, x=output, y=y, a=0, output=x)
        np.testing.assert_array_equal(output, y)

    def test_wrong_arguments_are_named(self):
        x, y, output = arrays()
        for error, message, wrong in (
            (TypeError, "y is a <class 'list'>", [1.0]),
            (kiln.InputError, "y: Kiln has no dtype", y.astype(np.complex64)),
            (kiln.InputError, "y: .*the last must be 1", np.asfortranarray(y)),
            (kiln.InputError, "y: .*broadcast", torch.ones(1).cpu().expand(5, 8)),
            (kiln.InputError, "do not broadcast", y[:2]),
            (OverflowError, "", 1 << 70),
            ((RuntimeError, ValueError), "", torch.empty(5, 8, device="meta")),
            (RuntimeError, "", torch.eye(5, 8).cpu().to_sparse()),
        ):
            with self.assertRaisesRegex(error, message):
                kiln.run(AXPY, x=x, y=wrong, a=1, output=output)
        with self.assertRaisesRegex(TypeError, "at most 64"):
            kiln.run("fuse", **{f"x{i}": 1 for i in range(65)})
        with self.assertRaisesRegex(ValueError, "did you mean 'conv.forward'"):
            kiln.run("conv.froward")

    def test_threads_share_the_contexts(self):
        inputs = torch.randn(8, 300, 8)
        outputs = torch.empty(8, 8)

        def work(i):
            for _ in range(20):
                kiln.run('fuse fn="function(x) return reduce_sum(softmax(x), 0) end"', x=inputs[i], output=outputs[i])

        threads = [threading.Thread(target=work, args=(i,)) for i in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.assert_close(outputs, inputs.softmax(-1).sum(1))

    def test_workspace_comes_from_pytorch_and_goes_back(self):
        self.addCleanup(configure)
        configure(host="sim", validate=False)
        a, b, output = torch.randn(8, 4096), torch.randn(16, 4096), torch.empty(8, 16)
        with torch.profiler.profile(profile_memory=True) as profile:
            kiln.run("gemm config=split_k=4", a=a, b=b, output=output)
        changes = [event.cpu_memory_usage + event.device_memory_usage for event in profile.events()]
        self.assertGreaterEqual(max(changes), 4 * output.nbytes)
        self.assertEqual(sum(changes), 0)
        self.assert_close(output, a.double() @ b.double().T)

    @needs_gpu
    def test_it_runs_in_the_current_stream(self):
        x, output = torch.zeros(5, 8), torch.empty(5, 8)
        self.addCleanup(configure)
        configure(validate=False)
        kiln.run("fuse", x=x, output=output)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            kiln.run("fuse", x=x.fill_(7), output=output)
            self.assertEqual(output.unique().tolist(), [7])

    @needs_gpu
    def test_cupy_and_jax(self):
        try:
            import cupy
            import jax
        except ImportError as lack:
            raise unittest.SkipTest(str(lack)) from None
        x, y, _ = arrays()
        for output in torch.empty(5, 8), cupy.empty((5, 8), cupy.float32):
            kiln.run(AXPY, x=jax.numpy.asarray(x), y=cupy.asarray(y), a=2, output=output)
            np.testing.assert_allclose(cupy.from_dlpack(output).get(), 2 * x + y, rtol=1e-5, atol=1e-6)


class Describing(Case):
    def test_it_lists_every_tensor(self):
        found = kiln.describe("conv.downsample", coords=np.zeros((10, 3), np.int32))
        self.assertEqual(list(found), ["coords", "out_coords", "count"])
        self.assertEqual(found["out_coords"], kiln.Operand("int32", (10, 4), "out", ("N", None)))
        self.assertEqual(kiln.describe("conv.downsample", coords=found["coords"]), found)

    def test_it_refuses_what_is_no_tensor(self):
        self.assertRaisesRegex(TypeError, "coords is a", kiln.describe, "conv.downsample", coords=[1])
        with self.refuses("coords is complex64"):
            kiln.describe("conv.downsample", coords=np.zeros(3, np.complex64))
        with self.refuses("rank 9"):
            kiln.describe("conv.downsample", coords=kiln.Operand("int32", (1,) * 9))


class Options(Case):
    def setUp(self):
        self.addCleanup(configure)

    def test_bad_ones_leave_the_old_in_place(self):
        configure(op_path=[ROOT / "examples/ops"])
        for message, bad in ("mode", "fast"), ("host", "cuda"), ("op_path", "/no/such/op_path"):
            with self.refuses(message):
                configure(**{message: bad})
        self.assertTrue(kiln.describe("coba.neurons"))

    def test_modes_and_stats(self):
        x, _, output = arrays()
        database = f"{FOLDER.name}/modes.db"
        configure(host="sim", mode="frozen", database=database)
        self.assertRaises(kiln.NotTunedError, kiln.run, "fuse", x=x, output=output)
        configure(host="sim", mode="tune", tune_seconds=0.01, database=database)
        kiln.run("fuse", x=torch.from_numpy(x), output=output)
        self.assertGreater(min(kiln.stats().compiled, kiln.stats().timed), 0)
        configure(host="sim", mode="frozen", database="", shipped=database)
        kiln.run("fuse", x=x, output=output)
        self.assertEqual(kiln.stats(), kiln.Stats(0, 0))

    def test_warnings_are_logged(self):
        x, _, output = arrays()
        configure(database=__file__)
        with self.assertLogs("kiln", "WARNING") as logs:
            kiln.run("fuse", x=x, output=output)
        self.assertIn("going on without it", logs.output[0])

    def test_an_interrupt_while_logging_is_not_lost(self):
        x, _, output = arrays()
        configure(database=__file__)
        with mock.patch("logging.Logger.log", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, kiln.run, "fuse", x=x, output=output)
        kiln.run("fuse", x=x, output=output)

    def test_pytorch_is_imported_only_on_need(self):
        program = "import sys, kiln; assert 'torch' not in sys.modules; kiln.conv.Voxels"
        self.assertEqual(subprocess.run([sys.executable, "-c", program], check=False).returncode, 0)


main()
