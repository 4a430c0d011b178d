"""Replays what each primitive did on an H100. A misread manual would fool both kernel and simulator.

To record again, on a GPU of sm_90 or later:
    kiln run test.primitives --ops tests/ops --mode nearest --out tests/data/primitives.safetensors
"""

import re

import numpy as np
from harness import DEVICE, TESTS, Case, load, main


class Primitives(Case):
    def test_results_match_the_recording_to_the_bit(self):
        self.kiln("run", "test.primitives", "--mode", "nearest", "--device", DEVICE, "--out", self.out)
        got, recorded = load(self.out), load(TESTS / "data/primitives.safetensors")
        self.assertEqual(got.keys(), recorded.keys())
        if DEVICE == "cuda" and re.search(r"\bsm_8\d\b", self.kiln("doctor").stdout):
            del recorded["round_tf32_result"]  # before sm_90, ties go away from zero
        for name, bits in recorded.items():
            np.testing.assert_array_equal(got[name], bits, name)


main()
