"""kiln.conv, against dense convolutions."""

import copy
import subprocess
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.functional import conv3d, conv_transpose3d
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from kiln import conv, fuse
from tests.python.scenery import SIDE, Net, cube, dense, sampled, scene
from tests.python.support import DEVICE, FOLDER, GPU, ROOT, Case, configure, needs_gpu, noise, not_simulated, spying

pytestmark = pytest.mark.devices("cpu", "sim", "cuda")


class Scene(Net):
    """Keeps its voxels, and so their maps, from call to call."""

    def __init__(self):
        super().__init__()
        self.voxels = conv.Voxels(scene())

    def forward(self, features):
        return self.layers(conv.SparseTensor(features, self.voxels)).features


class Convolution(Case):
    @pytest.mark.skipif(GPU, reason="NumPy's memory is the host's")
    def test_a_map_follows_a_table_that_numpy_edits(self):
        for dtype in "i4", "i8":
            table, x = np.arange(3, dtype=dtype)[:, None].copy(), torch.arange(3.0)[:, None]
            map = conv.Map(torch.from_numpy(table), 3)
            for rows in [0, 1, 2], [2, 0, 1]:
                table[:, 0] = rows
                self.assertEqual(conv.convolve(x, torch.ones(1, 1, 1), map)[:, 0].tolist(), rows)

    def test_submanifold(self):
        coords = scene()
        map = conv.Voxels(coords).submanifold_map(np.int64(3), dilation=2)
        self.assert_matches(
            lambda x, w, b: conv.convolve(x[:, 1:5], w, map, b),
            lambda x, w, b: sampled(conv3d(dense(coords, x[:, 1:5]), cube(w, 3), b, padding=2, dilation=2), coords),
            *(noise(90, 6), noise(5, 27, 4), noise(5)),
        )

    def test_strided_and_transposed(self):
        fine = conv.Voxels(scene())
        map, coarse = fine.strided_map(), fine.coarser().coords
        self.assertEqual(len(coarse), len((fine.coords // torch.tensor([1, 2, 2, 2])).unique(dim=0)))
        self.assert_matches(
            lambda x, w: conv.convolve(x, w, map),
            lambda x, w: sampled(conv3d(dense(fine.coords, x), cube(w, 2), stride=2), coarse),
            *(noise(90, 4), noise(4, 8, 4)),
        )
        self.assert_matches(
            lambda x, w: conv.convolve(x, w, map, transposed=True),
            lambda x, w: sampled(
                conv_transpose3d(dense(coarse, x, SIDE // 2), cube(w, 2).transpose(0, 1), stride=2), fine.coords
            ),
            *(noise(len(coarse), 4), noise(4, 8, 4)),
        )

    @not_simulated
    def test_a_graph_traced_without_gradients_has_the_right_ones(self):
        map, x, weight = conv.Voxels(scene()).strided_map(), noise(90, 4), noise(4, 8, 4)
        traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x: conv.convolve(x, weight, map))(x.detach())
        self.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (traced(x), conv.convolve(x, weight, map))))

    def test_schedules_have_kilns_size(self):
        for rows, taps in (0, 27), (256, 32), (257, 33):
            self.assertEqual(conv.Map(torch.full((rows, taps), -1).int(), 0).neighbor.shape, (rows, taps))


@not_simulated
class Modules(Case):
    def test_a_layer_tells_its_channels(self):
        layer = conv.SubmanifoldConv3d(4, 6, groups=2)
        self.assertEqual((layer.in_channels, layer.out_channels), (4, 6))
        layer.out_channels = 3  # as a subclass or a pruning tool may
        self.assertEqual(layer.out_channels, 3)

    def test_resetting_a_layer_leaves_its_children_alone(self):
        layer = conv.SubmanifoldConv3d(4, 4)
        layer.norm = torch.nn.BatchNorm1d(4)
        layer.reset_parameters()
        self.assertEqual(layer.norm.weight.tolist(), [1] * 4)

    def test_layers_share_maps_and_schedules(self):
        for width, trains, schedules in (16, True, 3), (16, False, 1), (4, True, 0):
            with spying() as calls, torch.set_grad_enabled(trains):
                Net(width)(noise(90, width), scene())
            made = sorted(problem.split()[0].removeprefix("conv.") for problem, _ in calls)
            wanted = ["downsample", *["forward"] * 4, *["neighbors"] * 2, "repeats", *["schedule"] * schedules]
            self.assertEqual(made, [*wanted, "transpose_map"])

    def test_padding_changes_nothing(self):
        net, x, coords = Net(), noise(90, 4), scene()
        results = [net(x, coords, padded) for padded in (False, True)]
        grads = [torch.autograd.grad(y.square().sum(), [x, *net.parameters()]) for y in results]
        for got, wanted in results, *zip(*grads, strict=True):
            self.assert_close(got, wanted)

    def test_maps_from_an_evaluation_serve_for_training(self):
        layers, x = Net().layers, conv.SparseTensor(noise(90, 4), conv.Voxels(scene()))
        with torch.inference_mode():
            evaluated = layers(x).features
        trained = layers(x).features
        trained.sum().backward()
        self.assert_close(trained, evaluated)

    def test_no_voxels(self):
        net = Net()
        net(noise(0, 4), scene(0)).sum().backward()
        self.assertFalse(any(parameter.grad.any() for parameter in net.parameters()))

    def test_autocast(self):
        net, x, coords = Net(), noise(90, 4), scene()
        with torch.autocast(x.device.type, torch.bfloat16):
            y = net(x, coords)
        y.sum().backward()
        self.assertEqual((y.dtype, x.grad.dtype), (torch.bfloat16, torch.float32))
        self.assert_close(y, net(x, coords), 2e-2)

    def test_autocast_rounds_the_weights_with_no_cast(self):
        x, voxels = noise(90, 16).bfloat16(), conv.Voxels(scene())
        for kernel in 1, 3:
            layer = conv.SubmanifoldConv3d(16, 8, kernel, bias=False)
            with torch.autocast(x.device.type, torch.bfloat16):
                y = layer(conv.SparseTensor(x, voxels)).features
            self.assertTrue(any(getattr(to, "variable", None) is layer.weight for to, _ in y.grad_fn.next_functions))
            (grad,) = torch.autograd.grad(y.sum(), layer.weight)
            rounded = layer.bfloat16()(conv.SparseTensor(x, voxels)).features
            self.assert_close(y, rounded, 1e-3)
            self.assert_close(grad, torch.autograd.grad(rounded.sum(), layer.weight)[0].float(), 4e-3)

    def test_compiled(self):
        net = Net()
        for padded in True, False:
            function = partial(net, padded=padded)
            self.assert_compiles_once(function, lambda n: (noise(n, 4), scene(n)), parameters=[*net.parameters()])

    def test_compiled_with_a_norm_on_a_coarse_level(self):
        layer, norm = conv.StridedConv3d(4, 4), torch.nn.BatchNorm1d(4, track_running_stats=False)

        def net(x, coords):
            return norm(layer(conv.SparseTensor(x, conv.Voxels(coords))).features)

        compiled = torch.compile(net, fullgraph=True, dynamic=True, backend="aot_eager")
        for frame in (noise(90, 4), scene()), (noise(50, 4), scene(25).repeat(2, 1)):
            self.assert_close(compiled(*frame), net(*frame))

    def test_selective_checkpointing(self):
        net, x, coords = Net(), noise(90, 4), scene().long()

        def block(x):
            y = net.layers(x).features
            return y * (y[:, :1] < 0) * y.clone()

        def given():
            return conv.SparseTensor(x, conv.Voxels(coords))

        saved = [torch.ops.aten.lt.Scalar, torch.ops.aten.clone.default, torch.ops.kiln.conv_schedule.default]
        policy = partial(create_selective_checkpoint_contexts, saved)
        results = block(given()), checkpoint(block, given(), use_reentrant=False, context_fn=policy)
        self.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in results))

    def test_fully_sharded(self):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        torch.distributed.init_process_group(rank=0, world_size=1, store=torch.distributed.HashStore())
        self.addCleanup(torch.distributed.destroy_process_group)
        layers, x = Net().layers, conv.SparseTensor(noise(90, 4), conv.Voxels(scene()))
        wanted = torch.autograd.grad(layers(x).features.square().sum(), [*layers.parameters()])
        mesh = torch.distributed.device_mesh.init_device_mesh(x.features.device.type, (1,))
        for module in *layers, layers:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float32, output_dtype=torch.float32))
        sharded = [*layers.parameters()]
        layers(x).features.square().sum().backward()
        for parameter, gradient in zip(sharded, wanted, strict=True):
            self.assert_close(parameter.grad.to_local(), gradient)

    def test_an_exported_sparse_tensor_serves_only_its_own_voxels(self):
        layers, x = Net().layers, conv.SparseTensor(noise(90, 4), conv.Voxels(scene()))
        program = torch.export.export(layers[0], (x,)).module()
        self.assert_close(program(x).features, layers[0](x).features)
        self.assertRaises(ValueError, program, conv.SparseTensor(x.features, conv.Voxels(scene())))

    def test_exported_for_any_number_of_coarse_voxels(self):
        net, x = Net(), noise(90, 4)
        program = torch.export.export(net, (x, scene())).module()
        for coords in scene(), scene() * 2:
            self.assert_close(program(x, coords), net(x, coords))

    def test_tracers_and_transforms_leave_the_voxels_usable(self):
        x = noise(90, 4)
        uses = {
            "export": lambda net: torch.export.export(net, (x,)),
            "export after an evaluation": lambda net: (torch.no_grad()(net)(x), torch.export.export(net, (x,))),
            "grad": lambda net: torch.func.grad(lambda x: net(x).sum())(x),
            "compile": lambda net: torch.compile(net, backend="aot_eager", fullgraph=True)(x),
        }
        for name, use in uses.items():
            with self.subTest(name):
                net = Scene()
                wanted = Net.forward(net, x, net.voxels.coords)
                use(net)
                for got in net(x), copy.deepcopy(net)(x):
                    self.assert_close(got, wanted)
                    self.assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in (got, wanted)))

    @needs_gpu
    def test_a_frame_in_a_graph(self):
        net, x = Net(), noise(90, 4)
        self.addCleanup(configure)
        configure(validate=False)
        self.assert_replays(lambda coords: net(x, coords, True), scene())

    def test_wrong_input(self):
        layer, voxels = conv.SubmanifoldConv3d(4, 4), conv.Voxels(scene())
        for message, features in ("weight has Ci=4 but input has Ci=6", noise(90, 6)), ("89 rows", noise(89, 4)):
            with self.refuses(message):
                layer(conv.SparseTensor(features, voxels))
        with self.refuses("repeat"):
            conv.neighbors(scene()[[0, 1, 0]])
        with self.refuses("odd"):
            voxels.submanifold_map((3, 2, 3))
        with self.refuses("must undo a strided one"):
            conv.TransposedConv3d(4, 4)(conv.SparseTensor(noise(90, 4), voxels))

    def test_wrong_types(self):
        x, voxels = noise(90, 4), conv.Voxels(scene())
        for kind in conv.SubmanifoldConv3d, conv.StridedConv3d, conv.TransposedConv3d:
            with self.refuses("input has the type Tensor; expected SparseTensor"):
                kind(4, 4)(x)
            with self.refuses("voxels has the type Tensor; expected Voxels"):
                kind(4, 4)(conv.SparseTensor(x, voxels.coords))
            with self.refuses("in_channels is 0"):
                kind(0, 4)
        with self.refuses("map has the type Voxels; expected Map"):
            conv.convolve(x, noise(4, 27, 4), voxels)
        map, operands = voxels.submanifold_map(), {"input": x, "weight": noise(4, 27, 4)}
        self.assert_needs_tensors(lambda *tensors: conv.convolve(*tensors, map), **operands)
        self.assert_needs_tensors(lambda *tensors: fuse.convolve(*tensors, map, epilogue="relu"), **operands)
        self.assert_needs_tensors(conv.neighbors, coords=voxels.coords)
        self.assert_needs_tensors(conv.downsample, coords=voxels.coords)
        self.assert_needs_tensors(lambda neighbor: conv.Map(neighbor, 90), neighbor=map.neighbor)

    def test_the_u_net_trains(self):
        command = [sys.executable, ROOT / "examples/sparse_unet.py", "--device", DEVICE, "--steps", "30"]
        with mock.patch.dict("os.environ", KILN_DB=f"{FOLDER.name}/kiln.db", KILN_MODE="nearest"):
            said = subprocess.run(command + ["--points", "300"] * (not GPU), capture_output=True, text=True, check=True)
        losses = [float(line.split()[3].rstrip(",")) for line in said.stdout.splitlines()]
        self.assertLess(losses[-1], 0.6 * losses[0])
