"""The first convolution to run foretells the keys of all the others."""

import copy
import itertools
import re
from unittest import mock

import pytest
import torch

import kiln
from kiln import _native, conv
from kiln.conv import _foresight
from tests.python.scenery import scene
from tests.python.support import DEVICE, Case, configure, spying

pytestmark = pytest.mark.devices("cpu", "cuda")


def family(plan):
    return re.sub(r" [NM]=\d+", "", plan.key)


class Residual(torch.nn.Module):
    def __init__(self, width, bias):
        super().__init__()
        self.layer, self.norm = (
            conv.SubmanifoldConv3d(width, width, bias=bias),
            conv.BatchNorm(width, activation="relu"),
        )

    def forward(self, x):
        return self.norm(self.layer(x), x)


class Foresight(Case):
    def step(self, net, coords, padded):
        """The families that it foresees, and those that it needs beyond the survey of its voxels."""
        with mock.patch.object(_native, "foresee") as foresee, spying() as calls:
            for _ in range(2):
                x = conv.SparseTensor(torch.randn(len(coords), 4), conv.Voxels(coords, padded=padded))
                net(x).features.sum().backward()
        surveys = "conv.repeats", "conv.unchanged"
        needed = {
            family(kiln.Plan(problem, **tensors)) for problem, tensors in calls if not problem.startswith(surveys)
        }
        problems = [call.args[2] for call in foresee.call_args_list]
        self.assertEqual(len(problems), len(set(problems)))
        return {family(kiln.Plan(problem)) for problem in problems}, needed

    def net(self):
        _foresight.layers.clear()
        return torch.nn.Sequential(
            conv.SubmanifoldConv3d(4, 8, bias=False),
            conv.StridedConv3d(8, 4),
            conv.SubmanifoldConv3d(4, 4, 1),
            conv.TransposedConv3d(4, 16),
            conv.BatchNorm(16),
            conv.Conv3d(16, 16, 2, 2, bias=False),
            conv.InverseConv3d(16, 16, 2, 2, groups=16),
        )

    def test_all_that_a_step_needs(self):
        coords = scene(40)
        for what, given, padded in (
            ("distinct", coords, False),
            ("three columns", coords[coords[:, 0] == 0, 1:].contiguous(), False),
            ("padded", coords, True),
        ):
            with self.subTest(what):
                foreseen, needed = self.step(copy.deepcopy(self.net()), given, padded)
                self.assertEqual(needed - foreseen, set())
                self.assertLessEqual(len(foreseen), 2 * len(needed))

    def test_training_after_a_validation_and_padding_after_none(self):
        net, coords = self.net(), scene(40)
        with torch.no_grad():
            net(conv.SparseTensor(torch.randn(40, 4), conv.Voxels(coords)))
        for padded in False, True:
            foreseen, needed = self.step(net, coords, padded)
            self.assertEqual(needed - foreseen, set())
        self.assertEqual(self.step(net, coords, True)[0], set())

    def fold(self, padded, bias):
        """By family, the launch at which each product is first foreseen, and that at which it is first needed."""
        layers, foreseen, needed = [], {}, {}
        for width in 16, 32, 64:
            layers += conv.SubmanifoldConv3d(width // 2, width, bias=bias), conv.BatchNorm(width)
            layers += Residual(width, bias), conv.SubmanifoldConv3d(width, width, 1)

        def foresee(context, place, problem):
            if problem.startswith("conv.forward"):
                foreseen.setdefault(family(kiln.Plan(problem)), len(calls))

        _foresight.layers.clear()
        with mock.patch.object(_native, "foresee", foresee), spying() as calls:
            x = conv.SparseTensor(torch.randn(40, 8), conv.Voxels(scene(40), padded=padded))
            conv.fold(copy.deepcopy(torch.nn.Sequential(*layers)))(x)
        for launch, (problem, tensors) in enumerate(calls):
            if problem.startswith("conv.forward"):
                needed.setdefault(family(kiln.Plan(problem, **tensors)), launch)
        return foreseen, needed

    def test_a_folded_model_waits_once_for_each_epilogue(self):
        for padded, bias in itertools.product((False, True), repeat=2):
            with self.subTest(padded=padded, bias=bias):
                foreseen, needed = self.fold(padded, bias)
                late = [key for key, launch in needed.items() if foreseen[key] == launch]
                self.assertEqual((len(needed), len(late)), (9, 3))
                self.assertLessEqual(len(foreseen), 2 * len(needed))

    def test_it_computes_nothing_of_other_layers(self):
        net, lazy, bias = self.net(), conv.SubmanifoldConv3d(4, 4), mock.Mock(side_effect=torch.clone)
        lazy.weight = torch.nn.UninitializedParameter()
        parametrization = type("Counted", (torch.nn.Module,), {"forward": lambda _, x: bias(x)})()
        torch.nn.utils.parametrize.register_parametrization(net[1], "bias", parametrization)
        bias.reset_mock()
        net[0](conv.SparseTensor(torch.randn(40, 4), conv.Voxels(scene(40))))
        bias.assert_not_called()
        self.assertEqual([layer for layer in _foresight.layers if not layer._foreseen], [lazy])

    def test_a_deterministic_program_holds_its_configs(self):
        self.addCleanup(configure)
        self.addCleanup(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        for mode, held in (None, True), ("nearest", False):
            configure(mode=mode)
            with spying() as calls:
                conv.neighbors(scene())
            self.assertEqual("deterministic=true" in calls[-1][0], held)

    @pytest.mark.skipif(DEVICE != "cuda", reason="the host's references have nothing to foresee")
    def test_the_results_do_not_depend_on_it(self):
        self.addCleanup(configure)
        net, coords, features = self.net(), scene(), torch.randn(90, 4)
        configure(mode=None, database="")
        got = net(conv.SparseTensor(features, conv.Voxels(coords))).features
        configure()
        torch.testing.assert_close(got, net(conv.SparseTensor(features, conv.Voxels(coords))).features)
