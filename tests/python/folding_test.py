"""kiln.conv.fold gives what the model gives, in fewer ops."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from kiln import conv, spconv
from tests.python.scenery import scene
from tests.python.support import GPU, Case, configure, needs_gpu, spying

pytestmark = pytest.mark.devices("cpu", "cuda")


class Model(nn.Module):
    """Two layers and two norms, which `wiring` joins."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.wide, self.thin = wiring, conv.SubmanifoldConv3d(8, 8), conv.SubmanifoldConv3d(8, 8, 1)
        self.norm, self.fused = nn.BatchNorm1d(8), conv.BatchNorm(8, activation="leaky_relu")
        for tensor in *self.norm.state_dict().values(), *self.fused.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, features, coords, padded=False):
        return self.wiring(self, conv.SparseTensor(features.clone(), conv.Voxels(coords, padded=padded)))


def residual(m, x):
    y = m.norm(m.wide(x).features)
    y += m.norm(m.thin(x).features)
    return functional.relu(y, inplace=True)


def fused(m, x):
    return m.fused(m.wide(x), x).features


def used_twice(m, x):
    y = m.wide(x).features
    normed = m.norm(y)
    y.relu_()
    return torch.cat([normed, y + y, functional.gelu(y, approximate="tanh")], 1)


def written_later(m, x):
    y = functional.silu(m.wide(x).features)
    view = y[:, :4]
    y.relu_()
    y[0] = 1
    return view + y[:, 4:]


def other_sums(m, x):
    return torch.add(m.wide(x).features, x.features, alpha=2) + (m.thin(x).features + x.features[:1]) + 1


class Folding(Case):
    def compare(self, wiring, padded=False):
        """Gives the number of launches that have an epilogue."""
        model, features, coords = Model(wiring), torch.randn(90, 8), scene()
        coords[::9] = -1 if padded else coords[::9]
        folded = conv.fold(model)
        with spying() as calls, torch.inference_mode():
            got = folded(features, coords, padded)
        self.assertIs(type(got), torch.Tensor)
        self.assert_close(got, model(features, coords, padded))
        self.assertNotIn("conv.batch_norm", [problem.split()[0] for problem, _ in calls])
        return sum("epilogue" in problem for problem, _ in calls)

    def test_norms_skips_and_activations(self):
        for padded in False, True:
            self.assertEqual((self.compare(residual, padded), self.compare(fused, padded)), (2, 1))

    def test_what_an_epilogue_cannot_take(self):
        self.assertEqual([self.compare(wiring) for wiring in (used_twice, written_later, other_sums)], [2, 1, 0])

    def test_it_follows_the_models_state(self):
        model, frame = Model(residual), (torch.randn(90, 8), scene())
        folded = conv.fold(model)
        folded(*frame)
        model.load_state_dict(Model(residual).state_dict())
        self.assert_close(folded(*frame), model(*frame))
        model.train()
        self.assert_close(folded(*frame), model(*frame))

    def test_autocast(self):
        model, frame = Model(residual), (torch.randn(90, 8), scene())
        with torch.autocast(frame[0].device.type, torch.bfloat16):
            got = conv.fold(model)(*frame)
        self.assertEqual(got.dtype, torch.bfloat16)
        self.assert_close(got, model(*frame), 1e-2)

    def test_operands_may_be_overwritten(self):
        def by_version(m, x):
            y = m.wide(x).features
            return x.features.zero_() + y

        def by_alias(m, x):
            alias = x.features.data
            y = m.norm(m.wide(x).features)
            functional.relu(alias, inplace=True)
            return y

        def by_rebinding(m, x):
            kept, m.wide.weight.data = m.wide.weight.data, m.wide.weight.round(decimals=1)
            y = m.wide(x).features
            m.wide.weight.data = kept
            return y

        self.assertEqual([self.compare(wiring) for wiring in (by_version, by_alias, by_rebinding)], [0, 1, 0])

    @pytest.mark.skipif(GPU, reason="NumPy's memory is the host's")
    def test_numpy_may_overwrite_an_operand(self):
        def reuses(m, x):
            buffers = np.ones((2, 90, 8), "f4")
            y = m.wide(x.with_features(torch.from_numpy(buffers[0]))).features
            z = m.thin(x).features + torch.from_numpy(buffers[1])
            buffers[:] = 0
            return y * z

        self.assertEqual(self.compare(reuses), 0)

    def test_a_result_of_spconvs_is_a_plain_tensor(self):
        model = spconv.SparseSequential(spconv.SubMConv3d(8, 8, 3), nn.ReLU())
        coords = scene()
        x = spconv.SparseConvTensor(torch.randn(90, 8), coords - coords.amin(0), [99] * 3, 9)
        got = conv.fold(model)(x).features
        self.assertIs(type(got), torch.Tensor)
        self.assert_close(got, model(x).features)

    def test_an_extension_that_overwrites_an_operand_is_an_error(self):
        def overwrites(m, x):
            y = m.wide(x).features
            torch.autograd.graph.increment_version(x.features)
            return y

        with self.refuses("cannot be folded"):
            conv.fold(Model(overwrites))(torch.randn(90, 8), scene())

    def test_a_model_that_enters_inference_mode(self):
        def writes(m, x):
            y = m.wide(x)
            return m.thin(y).features + y.features.relu_()

        self.assertEqual(self.compare(torch.inference_mode()(writes)), 0)

    def test_groups(self):
        x = conv.SparseTensor(torch.randn(90, 32), conv.Voxels(scene()))
        for groups in 2, 32:
            model = nn.Sequential(conv.SubmanifoldConv3d(32, 32, groups=groups), conv.BatchNorm(32, activation="relu"))
            self.assert_close(conv.fold(model)(x).features, model(x).features)

    def test_results_in_any_container_are_ready(self):
        model, frame = Model(lambda m, x: type("Box", (), {"y": residual(m, x)})), (torch.randn(90, 8), scene())
        box, wanted = conv.fold(model)(*frame), model(*frame).y
        model.wide.weight.data.zero_()
        self.assert_close(box.y, wanted)

    @needs_gpu
    def test_in_a_graph(self):
        folded, features = conv.fold(Model(residual)), torch.randn(90, 8)
        self.addCleanup(configure)
        configure(validate=False)
        self.assert_replays(lambda coords: folded(features, coords, True), scene())
