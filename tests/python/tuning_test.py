"""Plans, tuning offline and shipping, from Python."""

import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import kiln
import kiln.jax
from tests.python.support import DEVICE, GPU, ROOT, Case, configure

pytestmark = pytest.mark.devices("sim", "cuda")

OPS = ROOT / "tests/ops"
WORKLOAD = "test.valley N=100,1000 width=1"


class Fresh(Case):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(configure)
        self.folder = Path(folder.name)
        configure(op_path=OPS, database=self.folder / "kiln.db")

    def origin(self, size=100):
        return kiln.Plan("test.valley width=1", x=torch.ones(size)).origin


class Plans(Fresh):
    def test_one_serves_every_size_and_outlives_its_options(self):
        plan = kiln.Plan("test.valley config=a=2", x=torch.ones(100))
        self.assertEqual((plan.config, plan.origin), ("a=2,b=1,c=1,d=1", "forced"))
        self.assertIn("N=128", plan.key)
        self.assertGreaterEqual(plan.workspace, 400)
        configure()
        for size in 100, 3000, 0:
            x, y = torch.randn(size), torch.zeros(size)
            plan(x=x, y=y)
            self.assertTrue(torch.equal(y, 2 * x))
        self.assertEqual(kiln.stats().compiled, 0)

    def test_it_refuses_other_tensors(self):
        plan, x = kiln.Plan("test.valley", x=torch.ones(8)), torch.ones(8)
        with self.refuses("x is f16"):
            plan(x=x.half(), y=x)
        with self.refuses("y is missing"):
            plan(x=x)
        with self.refuses("gradient"):
            plan(x=x, y=torch.ones(8, requires_grad=True))
        with self.refuses("the call is on the host, but the plan was made on " + ("GPU 0" if GPU else "the host, in")):
            plan(x=np.ones(8, "f4"), y=np.ones(8, "f4"))


class Models(Fresh):
    def step(self):
        for size in 100, 1000:
            x, y = torch.randn(size), torch.empty(size)
            kiln.run("test.valley width=1", x=x, y=y)
            self.assertTrue(torch.equal(y, 2 * x))

    def double(self):
        return kiln.torch_op("test.valley width=1")(torch.ones(100))

    def test_a_deterministic_program_gets_the_keys_of_its_own_mode(self):
        self.addCleanup(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        configure(op_path=OPS, database=self.folder / "kiln.db", mode="frozen")
        kiln.tune(self.double, progress=lambda _: None)
        self.assertEqual(self.double().tolist(), [2] * 100)

    def test_the_winners_serve_with_no_database(self):
        configure(op_path=OPS, database="", mode="background")
        kiln.tune(self.double, progress=lambda _: None)
        self.double()
        self.assertEqual([row["origin"] for row in kiln.wait(progress=lambda _: True)["problems"]], ["tuned"])

    def test_it_waits_for_jax(self):
        configure(op_path=OPS, database="", host="sim")
        big = jax.device_put(np.ones((1000, 1000), "f4"), jax.devices("cpu")[0])
        step = jax.jit(lambda a: kiln.jax.op("test.valley width=1")((a @ a @ a @ a)[0, :100]))
        self.assertEqual(len(kiln.tune(lambda: step(big), progress=lambda _: None)["problems"]), 1)
        with self.refuses("ran no kernel"):
            kiln.tune(lambda: None, write_workload=self.folder / "w.txt", progress=lambda _: None)

    def test_one_stop_holds_for_every_context(self):
        configure(op_path=OPS, database="", mode="background", host="sim")
        self.double()
        kiln.run("test.valley", x=np.ones(9, "f4"), y=np.ones(9, "f4"))
        asked = []
        self.assertEqual((kiln.wait(progress=lambda now: not asked.append(now))["left"], len(asked)), (2, 1))

    def test_a_step_is_tuned_and_shipped(self):
        workload, shipped = self.folder / "workload.txt", self.folder / "shipped.db"
        with redirect_stderr(StringIO()) as printed:
            report = kiln.tune(self.step, seconds=600, write_workload=workload, export=shipped)
        self.assertIn("2 of 2 keys are tuned", printed.getvalue())
        self.assertEqual([row["origin"] for row in report["problems"]], ["tuned"] * 2)
        self.assertEqual(self.origin(5000), "nearest")  # in the earlier mode again
        self.assertEqual(kiln.db.verify(workload, binaries=True)["faults"], [])
        configure(op_path=OPS, database="", shipped=shipped, mode="frozen", validate=False)
        self.step()
        self.assertEqual(kiln.stats().compiled, 0)

    def test_the_background_mode_answers_first(self):
        configure(op_path=OPS, database=self.folder / "kiln.db", mode="background")
        self.step()
        self.assertEqual(kiln.wait(progress=lambda _: True)["left"], 2)
        self.assertEqual(kiln.wait()["left"], 0)
        self.step()
        self.assertEqual([row["effort"] for row in kiln.db.list()["winners"]], ["normal"] * 2)


class Offline(Fresh):
    def test_the_calls_that_follow_use_the_winners(self):
        self.assertEqual(self.origin(), "default")
        seen = []
        report = kiln.tune(misses=True, effort="quick", progress=seen.append, device=DEVICE)
        self.assertEqual([row["outcome"] for row in report["problems"]], ["tuned"])
        self.assertEqual((seen[0].keys_done, seen[0].keys), (0, 1))
        self.assertEqual(self.origin(), "database")
        self.assertGreater(kiln.stats().timed, 0)

    def test_an_exception_stops_it_and_keeps_what_is_done(self):
        def interrupt(progress):
            if progress.keys_done:
                raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt):
            kiln.tune([WORKLOAD, "test.valley N=5 width=1"], progress=interrupt, device=DEVICE)
        self.assertEqual([row["effort"] for row in kiln.db.list()["winners"]].count("normal"), 2)

    def test_shipping(self):
        workload, shipped = self.folder / "workload.txt", self.folder / "shipped.db"
        workload.write_text(f"# a comment\n{WORKLOAD}\n")
        kiln.tune(workload, effort="quick", device=DEVICE)
        self.assertEqual(kiln.db.export(shipped, workload, binaries=True)["winners"], 2)
        self.assertEqual(kiln.db.prune()["winners_dropped"], [])

        configure(op_path=OPS, database=self.folder / "other.db", mode="frozen")
        self.assertRaises(kiln.NotTunedError, self.origin)
        self.assertEqual(kiln.db.merge(shipped)["added"], 2)
        self.assertEqual(self.origin(), "database")
        self.assertIn("a=1", str(kiln.db.show("test.valley N=100 width=1")))
        kiln.db.verify(WORKLOAD, binaries=True)
        with self.assertRaises(kiln.NotTunedError) as caught:
            kiln.db.verify("test.valley N=7")
        self.assertEqual(len(caught.exception.report["faults"]), 1)

    def test_looking_at_ops(self):
        self.assertIn("gemm", [row["name"] for row in kiln.ops()["ops"]])
        self.assertIn("wgmma.mma_async", kiln.emit("gemm"))
        self.assertNotIn("wgmma.mma_async", kiln.emit("gemm", arch="sm_80"))
        self.assertEqual(kiln.check("test.valley", configs=2, device=DEVICE)["checked"], 2)

    def test_bad_input(self):
        with self.refuses("unknown effort 'hard'"):
            kiln.tune(WORKLOAD, effort="hard")
        with self.refuses("unknown op 'workload.txt'"):
            kiln.tune("workload.txt", device=DEVICE)
        with self.assertRaisesRegex(kiln.Error, "nowhere.db"):
            kiln.db.merge(self.folder / "nowhere.db")
