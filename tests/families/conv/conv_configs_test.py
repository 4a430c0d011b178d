"""Configs that would never win must be right too. Each sample covers pairs of knob values."""

import random
import unittest

import pytest

from tests.support.harness import AMPERE, DEVICE, Case

pytestmark = pytest.mark.devices("sim", "cuda")

WIDE, SAMPLE, FEW, FEWEST = (80, 40, 13, 6) if DEVICE == "cuda" else (5, 3, 1, 1)


class Configs(Case):
    def check(self, problem, count, device=DEVICE):
        report = self.report("check", *problem.split(), "--sample", count, "--device", device)
        self.assertEqual((report["checked"], report["failures"]), (count, []))

    def check_engines(self, problem, count):
        self.check(f"{problem} config=engine=mma", count)
        self.need_hopper()
        self.check(f"{problem} config=engine=wgmma", count)

    def test_wide_f16(self):
        self.check_engines("conv.forward N=300 M=259 Ci=40 Co=136 V=5 with=bias,schedule", WIDE)

    def test_bf16_over_several_windows_of_taps(self):
        self.check_engines("conv.forward dtype=bf16 Ci=8 Co=20 V=70", SAMPLE)

    def test_f16_one_element_at_a_time(self):
        self.check("conv.forward Ci=3 Co=17 V=40 with=bias,schedule", SAMPLE)

    def test_misaligned_f16(self):
        self.check("conv.forward Ci=16 Co=24 V=9 align=2 with=schedule", SAMPLE)
        self.check("conv.backward_weight Ci=72 Co=24 V=3 align=2 with=schedule,grad_bias", SAMPLE)

    def test_tf32_on_ampere_too(self):
        for op in "forward", "backward_weight":
            self.check(f"conv.{op} dtype=f32 tf32=true Ci=18 Co=40 V=8", SAMPLE, AMPERE)

    def test_exact_f32(self):
        self.check("conv.forward dtype=f32 Ci=5 Co=70 with=bias", SAMPLE)
        self.check("conv.backward_weight dtype=f32 Ci=37 Co=20 V=4 with=schedule", SAMPLE)

    def test_backward_input(self):
        self.check_engines("conv.backward_input dtype=f32 tf32=true Ci=19 Co=36 V=35 with=transposed,schedule", SAMPLE)

    def test_backward_weight(self):
        self.check_engines("conv.backward_weight N=900 M=1100 Ci=136 Co=72 V=3 with=schedule,grad_bias", WIDE)

    def test_backward_weight_with_no_schedule(self):
        self.check_engines("conv.backward_weight dtype=bf16 N=500 M=600 Ci=40 Co=136 V=2", SAMPLE)

    def test_backward_weight_of_lopsided_odd_channels(self):
        self.check("conv.backward_weight Ci=3 Co=33 V=3", SAMPLE)

    def test_repeats_and_padding(self):
        self.check_engines("conv.forward Ci=16 Co=24 V=9 with=bias,schedule,repeats,out_coords", FEW)
        self.check("conv.backward_input Ci=5 Co=7 V=3 with=transposed,repeats", FEW)
        self.check_engines("conv.backward_weight Ci=64 V=2 with=repeats,out_coords,grad_bias", FEW)

    def test_master_weights(self):
        self.check_engines("conv.forward master_weights=true Ci=24 V=3", FEWEST)
        self.check("conv.backward_input master_weights=true groups=64 V=3", 1)
        self.check_engines("conv.backward_weight master_weights=true dtype=bf16 V=2 with=grad_bias", FEWEST)

    def test_no_map(self):
        self.check_engines("conv.forward pointwise=true Ci=24 with=bias,repeats,out_coords", FEWEST)
        self.check("conv.backward_input pointwise=true Ci=5 with=out_coords", FEWEST)
        self.check_engines("conv.backward_weight pointwise=true with=grad_bias", FEWEST)

    def test_groups_of_whole_tiles(self):
        for op in "forward", "backward_input", "backward_weight":
            self.check_engines(f"conv.{op} M=150 groups=2 Ci=128 Co=256 V=3 with=schedule", FEWEST)

    def test_narrow_groups(self):
        self.check("conv.forward groups=64 with=bias,out_coords,repeats", 1)
        self.check("conv.backward_input groups=16 Ci=16 Co=32 V=8 with=transposed", 1)
        self.check("conv.backward_weight groups=64 V=3 with=grad_bias,repeats", 1)
        for op in "forward", "backward_weight":
            self.check(f"conv.{op} groups=3 Ci=6 Co=15 V=3 dtype=f32", 1)

    def test_a_long_sum_must_be_split(self):
        problem = "conv.forward", "V=343", "Ci=65536", "Co=1"
        self.assertIn("split_k=256", self.report("emit", *problem)["config"])
        self.fails(2, "so long a sum needs a greater split_k", "emit", *problem, "--config", "split_k=16")

    def test_shapes_drawn_at_random(self):
        draw = random.Random(3)
        for op in ("forward", "backward_input", "backward_weight") * (FEW):
            extras = ["transposed"] * (op == "backward_input") + ["schedule"] * draw.randint(0, 1)
            self.check(
                f"conv.{op} dtype={draw.choice(['f16', 'bf16', 'f32'])} tf32=true"
                f" N={draw.randint(1, 700)} M={draw.randint(1, 700)} V={draw.choice([1, 2, 8, 27, 33])}"
                f" Ci={draw.randint(1, 9) << draw.randint(0, 3)} Co={draw.randint(1, 9) << draw.randint(0, 3)}"
                + (f" with={','.join(extras)}" if extras else ""),
                2,
            )

    @unittest.skipUnless(DEVICE == "cuda", "it takes a GPU with 32 GB")
    def test_past_two_billion_elements(self):
        for problem in (
            "conv.forward N=18000000 Ci=128 V=3 with=schedule",
            "conv.backward_input M=18000000 Ci=128 V=1 config=engine=mma",
            "conv.backward_weight N=18000000 Ci=128 V=2 with=schedule,grad_bias",
            "conv.neighbors N=90000000",
        ):
            done = self.kiln("check", *problem.split(), status=None)
            if "cannot allocate" in done.stderr:
                self.skipTest(done.stderr)
            self.assertEqual(done.returncode, 0, done.stderr)

    def test_maps(self):
        self.check("conv.neighbors", 12)
        self.check("conv.neighbors with=out_coords kernel=2x3x4 stride=2 Do=3 align=8", 4)
        self.check("conv.downsample stride=2x3x4 align=8", 4)
        self.check("conv.neighbors with=out_coords kernel=2x3x1 stride=2 dilation=2 padding=0x1x0 transposed=true", 1)
        self.check("conv.downsample capped=true", 1)
        self.check("conv.transpose_map N=200 M=300", 2)
        self.check("conv.transpose_map V=8 with=repeats", 1)
        self.check("conv.schedule", 2)
        self.check("conv.repeats N=20000", 1)
