"""Clifford configs that would never win must be right too. Each sample covers pairs of knob values."""

import unittest
from itertools import product

import pytest

from tests.support.harness import AMPERE, DEVICE, SAMPLE, FamilyConfigs

pytestmark = pytest.mark.devices("sim", "cuda")

PRODUCT, LAYER = "grad_x,grad_y,grad_weight", "grad_x,grad_weight,grad_linear_weight,grad_linear_bias"
WIDEST = "p=4 q=1 F=136"


class Configs(FamilyConfigs):
    family = "clifford"

    def check_wgmma(self, problem, *clusters):
        self.need_hopper()
        for cluster in clusters:
            self.check(f"{problem} config=engine=wgmma,cluster={cluster}", SAMPLE - 1)

    def test_rows_in_a_cluster_and_in_two_kernels(self):
        problem = f"product_backward p=1 B=75 F=300 with=weight,{PRODUCT}"
        self.check(f"{problem} config=threads=32,per_thread=2", 1)
        self.check(f"{problem} config=threads=32,per_thread=2", 1, AMPERE)

    def test_more_rows_than_blocks(self):
        self.check("product p=0 B=1500 F=40 dtype=bf16 with=weight config=threads=32,per_thread=1,stages=3", 1)
        self.check("product_backward p=0 B=9000 F=20 with=weight,grad_weight config=threads=512,per_thread=1", 1)
        self.check("linear p=1 B=9000 F=8 tf32=true config=engine=mma", 1)

    def test_misaligned_halves_on_ampere(self):
        problem = f"layer_backward p=1 B=70 F=24 dtype=f16 align=2 with=weight,linear_bias,{LAYER}"
        self.check(f"{problem} config=engine=mma", SAMPLE - 1, AMPERE)

    def test_forming_products(self):
        problem = "fc_product B=70 F=36 Fo=72 tf32=true"
        self.check(f"{problem} config=engine=mma", SAMPLE - 1)
        self.check_wgmma(problem, *((1, 2) if SAMPLE > 2 else (2,)))

    def test_forming_products_of_halves_with_paths_that_vanish(self):
        self.check_wgmma("fc_product p=1 r=1 B=139 F=72 Fo=72 dtype=bf16 gate=false", 1)

    def test_forming_products_of_sixteen_blades(self):
        self.need_hopper()
        self.check("fc_product r=1 B=70 F=12 Fo=40 tf32=true config=engine=wgmma", SAMPLE - 1)

    def test_linear_maps(self):
        problem = "linear_backward p=1 B=139 F=136 Fo=256 tf32=true with=grad_x,grad_weight,grad_bias"
        self.check(f"{problem} config=engine=mma", SAMPLE - 1, AMPERE)
        self.check_wgmma(problem, 1, 2)

    def test_a_layer_of_halves_in_two_passes(self):
        self.check_wgmma(f"layer_backward p=2 B=70 F=40 Fo=72 dtype=bf16 fc=true with=linear_bias,{LAYER}", 2)

    def test_exact_f32(self):
        self.check(f"fc_product_backward p=2 B=70 F=37 Fo=20 with=output,scale,{PRODUCT} config=engine=mma", SAMPLE - 1)

    def test_each_gradient_alone(self):
        self.check("fc_product_backward p=0 B=70 F=8 with=output,scale,grad_y config=engine=mma", 1)
        self.check("layer_backward p=1 q=1 B=70 F=8 with=hidden,grad_linear_bias", 1)
        self.check(
            "layer_backward p=0 B=70 F=8 dtype=f16 fc=true normalize=false with=grad_weight config=engine=mma", 1
        )

    def test_a_long_sum_is_made_in_parts(self):
        problem = "linear p=0 B=3 F=132000 Fo=5 dtype=f16 with=bias"
        self.check(problem, 1)
        self.fails(2, "so long a sum", "emit", *f"clifford.{problem}".split(), "--config", "engine=wgmma")

    def test_fused_layers(self):
        pointwise = f"layer_backward p=1 B=37 F=20 tf32=true with=weight,linear_bias,{LAYER}"
        self.check(f"{pointwise} config=engine=fused,on_chip=all", SAMPLE - 1)
        connected = f"layer_backward p=1 q=1 B=37 F=12 Fo=20 dtype=bf16 fc=true maps=all with=output,scale,{LAYER}"
        self.check(f"{connected} blades=last axes=2 config=engine=fused,planes=1,on_chip=totals", SAMPLE - 1)

    def test_a_fused_layer_of_halves_whose_rows_are_spread_over_the_banks(self):
        problem = "layer p=2 B=37 F=12 dtype=bf16 with=weight,linear_bias"
        self.check(f"{problem} config=engine=fused,tile_rows=16,warps=4", 1)

    def test_more_tiles_than_fused_blocks(self):
        problem = "linear_backward p=1 r=1 B=2200 F=3 maps=all with=grad_x,grad_weight,grad_bias"
        self.check(f"{problem} config=engine=fused,tile_rows=8,warps=16,on_chip=none", 1)

    def test_tangents_in_phases_and_on_chip(self):
        problem = f"fc_product_backward p=1 B=21 F=20 Fo=9 dtype=f64 with=tangent_x,tangent_weight,{PRODUCT}"
        self.check(f"{problem} config=engine=phased", SAMPLE - 1)
        problem = "layer p=1 r=1 B=21 F=9 dtype=f16 fc=true with=linear_bias,scale,hidden,tangent_x,tangent_linear_bias"
        self.check(f"{problem} config=engine=fused", SAMPLE - 1)

    def test_the_gate_and_the_norm(self):
        self.check("gate_backward p=1 B=9 F=5 activation=gelu with=grad_x,tangent_x,tangent_grad_output", 1)
        self.check("norm_backward p=1 q=1 B=19 F=2 joint=true eps=0.8 blades=last with=grad_x,tangent_x", SAMPLE - 1)

    def test_a_recipe_transposes_misaligned_halves_whose_blades_are_last(self):
        problem = "fc_product p=2 B=12 F=17 Fo=35 dtype=bf16 blades=last axes=3 kind=join with=scale"
        self.check(f"{problem} config=engine=mma", SAMPLE - 1)

    def test_fused_is_the_default_where_it_has_won(self):
        for shape, engine in ("F=32", "fused"), ("F=32 blades=last", "fused"), ("F=96", "wgmma"):
            problem = f"clifford.layer_backward B=50000 {shape} tf32=true with=weight,linear_bias,{LAYER}"
            report = self.report("emit", *problem.split(), "--arch", "sm_90a")
            self.assertIn(f"engine={engine}", report["config"])

    def test_a_default_has_tiles_enough_to_fill_the_card(self):
        for op, rows, features in ("gate", 20000, 96), ("norm", 20000, 96), ("norm", 4096, 512):
            words = f"clifford.{op} B={rows} F={features} blades=last".split()
            knobs = dict(it.split("=") for it in self.report("emit", *words, "--arch", "sm_90a")["config"].split(","))
            self.assertGreater(rows / int(knobs["tile_rows"]) * int(knobs["warps"]), 132 * 32, words)

    def test_defaults_fit_every_card(self):
        for arch, settings in [*product(("sm_80", "sm_120"), ("p=3 tf32=true", WIDEST)), ("sm_90a", WIDEST)]:
            words = f"clifford.layer_backward {settings} fc=true with={LAYER}".split()
            self.assertIn("engine=", self.report("emit", *words, "--arch", arch)["config"])

    @unittest.skipUnless(DEVICE == "cuda", "it takes a GPU with 80 GB")
    def test_past_two_billion_elements(self):
        for problem in (
            "product p=2 B=4300000 F=128 dtype=bf16 with=weight",
            "product_backward p=2 B=4300000 F=128 dtype=bf16 with=weight,grad_x",
            "linear p=2 B=8500000 F=64 dtype=bf16",
            "linear_backward p=2 B=8500000 F=64 dtype=bf16 with=grad_x,grad_weight config=engine=mma",
            "fc_product p=2 B=17000000 F=32 dtype=bf16",
        ):
            done = self.kiln("check", *f"clifford.{problem}".split(), status=None)
            if "cannot allocate" in done.stderr:
                self.skipTest(done.stderr)
            self.assertEqual(done.returncode, 0, done.stderr)
