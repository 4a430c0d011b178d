"""Configs that would never win must be right too. Each sample covers pairs of knob values."""

import unittest

from harness import DEVICE, Case, main

SAMPLE = 40 if DEVICE == "cuda" else 7


class Configs(Case):
    def check(self, problem, count, device=DEVICE):
        report = self.report("check", *problem.split(), "--sample", count, "--device", device)
        self.assertEqual((report["checked"], report["failures"]), (count, []))

    def test_wide_f16(self):
        self.check("conv.forward N=300 M=259 Ci=40 Co=136 V=5 with=bias", 4 * SAMPLE)

    def test_bf16_over_several_windows_of_taps(self):
        self.check("conv.forward dtype=bf16 Ci=12 Co=20 V=70", SAMPLE)

    def test_f16_one_element_at_a_time(self):
        self.check("conv.forward Ci=3 Co=17 with=bias", SAMPLE)

    def test_misaligned_f16(self):
        self.check("conv.forward Ci=16 Co=24 V=9 align=4", SAMPLE)

    def test_tf32_on_ampere_too(self):
        self.check(
            "conv.forward dtype=f32 tf32=true Ci=18 Co=40 V=8", SAMPLE, "sim:sm_86" if DEVICE == "sim" else DEVICE
        )

    def test_exact_f32(self):
        self.check("conv.forward dtype=f32 Ci=5 Co=70 with=bias", SAMPLE)

    @unittest.skipUnless(DEVICE == "cuda", "it takes a GPU with 32 GB")
    def test_past_two_billion_elements(self):
        for problem in "conv.forward N=18000000 Ci=128 V=2", "conv.neighbors N=90000000":
            done = self.kiln("check", *problem.split(), status=None)
            if "cannot allocate" in done.stderr:
                self.skipTest(done.stderr)
            self.assertEqual(done.returncode, 0, done.stderr)

    def test_neighbors(self):
        self.check("conv.neighbors", 12)
        self.check("conv.neighbors with=out_coords kernel=2x3x4 stride=2 Do=3 align=8", 4)


main()
