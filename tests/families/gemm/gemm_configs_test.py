"""Configs of gemm that would never win must be right too. On a GPU, all of them are checked at one ragged shape."""

import unittest

import pytest

from tests.support.harness import AMPERE, DEVICE, SAMPLE, Case

pytestmark = pytest.mark.devices("sim", "cuda")

EPILOGUE = "epilogue=function(acc, bias, skip) return gelu(acc + bias) + skip end"
PROLOGUE = "prologue=function(a, gate) return exp(a) * gate end"


class Configs(Case):
    def check(self, problem, *more, count=SAMPLE, device=DEVICE):
        how_many = ["--sample", count] if count else ["--all-configs"]
        report = self.report("check", *problem.split(), *more, *how_many, "--device", device)
        self.assertEqual(report["failures"], [])
        self.assertGreater(report["checked"], 0)

    def test_blocks_that_take_several_tiles(self):
        self.need_hopper()
        for pins in "groups=in_turn,cluster=2,tile_m=64,stages=3", "groups=together,cluster=1,stages=4":
            self.check(f"gemm B=3 M=200 N=328 K=200 config=engine=wgmma,tile_n=16,split_k=2,{pins}", count=1)

    def test_wgmma(self):
        self.need_hopper()
        self.check("gemm M=267 N=136 K=328 config=engine=wgmma", EPILOGUE)
        self.check("gemm M=131 N=264 K=136 dtype=f16 b_layout=kn config=engine=wgmma,rewrite=tile", PROLOGUE, count=2)

    def test_each_part_of_the_main_loop(self):
        self.need_hopper()
        tf32 = "dtype=f32 tf32=true"
        for what, problem, pins, *hooks in (
            ("a TMA store and a direct tail", "B=2 M=150 N=360 K=72", "tile_m=128,tile_n=176,groups=together"),
            ("two slabs of f32", f"M=260 N=100 K=40 {tf32}", "tile_m=256,tile_n=112,groups=together,cluster=2"),
            ("three warpgroups", "M=400 N=264 K=136", "tile_m=192,tile_n=128,groups=together,cluster=2x2"),
            ("each with a prologue", "M=200 N=192 K=256", "tile_m=192,groups=together,rewrite=tile", PROLOGUE),
            ("boxes that four blocks share unevenly", "M=300 N=152 K=200", "tile_m=64,tile_n=144,cluster=4"),
            ("fewer boxes than blocks", "M=19 N=264 K=136 b_layout=kn", "tile_m=16,tile_n=64,cluster=1x4"),
            ("few rows, deep stages", "M=19 N=40 K=2100", "tile_m=16,tile_n=16,cluster=1x2"),
            ("a partial MN-major panel", "M=70 N=168 K=136 b_layout=kn", "tile_m=64,tile_n=80,cluster=2"),
            ("transposers", f"B=2 M=130 N=200 K=100 {tf32} b_layout=kn", "tile_m=64,tile_n=48,groups=in_turn"),
            ("packed operands", "B=2 M=67 N=75 K=141 b_layout=kn", "tile_n=64", EPILOGUE),
            ("rounding after a prologue", f"M=40 N=64 K=72 {tf32}", "tile_m=32,rewrite=tile", PROLOGUE),
            (
                "a stored function",
                "M=70 N=128 K=64",
                "tile_n=128",
                "epilogue=function(acc, bias) return acc + bias end",
            ),
        ):
            with self.subTest(what):
                self.check(f"gemm {problem} config=engine=wgmma,stages=most,split_k=1,{pins}", *hooks, count=1)

    def test_mma(self):
        self.check("gemm B=2 M=67 N=75 K=141 dtype=f16", EPILOGUE, PROLOGUE, device=AMPERE)
        self.check("gemm M=67 N=72 K=140 dtype=f32 tf32=true b_layout=kn", count=2, device=AMPERE)

    def test_blocks_of_a_cluster_that_lie_past_the_edge_load_nothing(self):
        epilogue = "epilogue=function(acc, t) return acc + slice(t, {0}, {256}) end"
        pins = "config=engine=wgmma,tile_m=64,tile_n=256,cluster=1x4,split_k=1"
        source = self.kiln("emit", "gemm", "M=64", "N=256", "K=64", "inputs=t:f32[512]", epilogue, pins).stdout
        self.assertRegex(source, r"\(arg_t, .* < 512;")

    def test_paired_columns(self):
        swiglu = "epilogue=function(acc, w) local gate, up = split(acc, -1, {68, 68}) return silu(gate) * up * w end"
        self.check("gemm B=2 M=35 N=136 K=72 b_shared=true inputs=w:bf16[B,M,68] with=output_sums", swiglu)

    def test_the_weights_gradient(self):
        self.check("gemm.backward_weight B=2 M=600 N=136 K=72 b_shared=true config=split_k=2", count=1)
        self.check("gemm.backward_weight B=2 M=67 N=35 K=50 dtype=f32 b_layout=kn", count=1, device=AMPERE)

    def test_the_convolution_with_an_epilogue(self):
        self.check("conv.forward N=200 Ci=64 Co=40 V=8 with=schedule", EPILOGUE)

    def test_matrices_that_wait_in_shared_memory(self):
        """Of two widths, which fit the prefetch buffers in whole or in part, and one that TMA cannot load."""
        self.need_hopper()
        epilogue = "epilogue=function(acc, gate, skip) return acc * gate + skip end"
        for gate, pins in ("u8", "tile_m=64,stages=4"), ("f32", "tile_m=256,stages=2"), ("f32", "tile_m=128,stages=3"):
            shape = f"N=300 Ci=40 Co=120 V=3 inputs=gate:{gate}[M,120] with=schedule"
            self.check(f"conv.forward {shape} config=engine=wgmma,tile_n=128,split_k=1,{pins}", epilogue, count=1)
        pins = "config=engine=wgmma,groups=in_turn,tile_m=128,tile_n=128,split_k=1,stages=4"
        for columns in 136, 131:
            self.check(f"gemm B=3 M=300 N={columns} K=72 inputs=gate:f32[B,M,{columns}] {pins}", epilogue, count=1)

    @unittest.skipUnless(DEVICE == "cuda", "it takes a real card's speed")
    def test_every_config(self):
        self.check("gemm M=267 N=264 K=1096", EPILOGUE, count=None)
