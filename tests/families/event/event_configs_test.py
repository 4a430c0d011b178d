"""Configs of the event ops that would never win must be right too. Each sample covers pairs of knob values."""

import unittest

import pytest

from tests.support.harness import AMPERE, DEVICE, SAMPLE, FamilyConfigs

pytestmark = pytest.mark.devices("sim", "cuda")

FEW = SAMPLE if DEVICE == "cuda" else 1  # where other tests run those kernels too

# The checks of one problem share its sample and its reference.
WIDE = "scatter B=2 n_pre=333 n_conn=52 n_post=3001 rate=0.2 dtype=f16 index_dtype=i64 accumulate=true"
SORTED = "scatter B=2 n_pre=323 n_conn=301 n_post=70000 shared=true with=layout rate=0.1 binary=false dtype=bf16"


class Configs(FamilyConfigs):
    family = "event"

    def test_more_spikes_than_a_list_holds(self):
        shape = "scatter B=2 n_pre=35001 n_conn=2 n_post=3001 rate=0.3 shared=true spike_dtype=f16"
        self.check(f"{shape} config=strategy=slices,slices=2,parts=1,block=256", 1)
        self.check(f"{shape} config=strategy=mail,slices=8,parts=2,block=256", 1)

    def test_layouts(self):
        self.check("prepare n_pre=99 n_conn=301 n_post=200000", 1)
        self.check(f"{SORTED} config=sorted=true,cluster=1", FEW)

    def test_weights(self):
        self.check("scatter B=2 n_pre=5333 n_conn=52 n_post=3001 rate=0.02", 4 * SAMPLE if DEVICE == "cuda" else SAMPLE)

    def test_ragged_rows(self):
        shape = "n_pre=1371 nnz=10003 n_post=301 rate=0.5"
        self.check(f"csr_scatter {shape} shared=true index_dtype=u16 offset_dtype=i64 accumulate=true", FEW)
        self.check(f"csr_weight_grad {shape} shared=true dtype=bf16", FEW)

    def test_delays_in_a_table_add_in_order(self):
        self.check("send B=2 n_pre=99 n_conn=21 n_post=7 slots=3 spike_dtype=f16 binary=false deterministic=true", 1)

    def test_parts_that_add_up_in_a_cluster(self):
        self.need_hopper()
        self.check(f"{WIDE} config=strategy=slices,cluster=2,parts=2,slices=4", 1)
        self.check(f"{SORTED} config=strategy=slices,cluster=2,parts=4,sorted=true,block=256", 1)

    def test_doubles_in_more_slices_than_were_asked_for(self):
        shape = "scatter n_pre=99 n_conn=20 n_post=30000 dtype=f64 binary=false accumulate=true"
        self.check(f"{shape} config=strategy=mail,slices=2,adder=exchange", 1, AMPERE)

    def test_a_shared_double_does_not_narrow_the_accesses(self):
        for op, pins in ("scatter", ",strategy=rows"), ("gather", ""), ("weight_grad", ""):
            problem = f"event.{op} n_pre=99 n_conn=20 dtype=f64 shared=true config=width=4{pins}"
            self.assertIn("width=4", self.report("emit", *problem.split(), "--arch", "sm_90a")["config"])
        self.check("csr_gather n_pre=99 n_post=70 dtype=f64 shared=true", 1)

    def test_i64_indices_and_wide_sums(self):
        self.check(WIDE, FEW)

    def test_misaligned_tensors(self):
        self.check("scatter n_pre=500 n_conn=16 n_post=90 dtype=f16 index_dtype=u16 align=2", 1)

    def test_gathers(self):
        self.check("gather B=3 n_pre=137 n_conn=300 n_post=130001 dtype=f16", FEW)
        self.check("gather B=2 n_pre=137 n_conn=700 n_post=130001 shared=true with=layout config=sorted=true", FEW)

    @unittest.skipUnless(DEVICE == "cuda", "the simulator runs this kernel in synapses_test.c, and on ragged rows")
    def test_weight_gradients(self):
        self.check("weight_grad B=2 n_pre=1371 n_conn=52 n_post=1301 shared=true rate=0.3", FEW)

    @unittest.skipUnless(DEVICE == "cuda", "it takes a real card's memory and speed")
    def test_tables_of_more_than_two_billion_entries(self):
        shape = "n_pre=2100000 n_conn=1024 n_post=60000"
        for op in "connect", "prepare":
            self.check(f"{op} {shape}", 1)
        for op in "gather", "weight_grad", "scatter":
            self.check(f"{op} {shape} dtype=f16 index_dtype=u16", 2)

    def test_near_rates_share_a_key_and_round_ones_keep_theirs(self):
        for given, kept in {
            "0.011": "",
            "0.012": "",
            "0.015": "0.02",
            "0.005": "0.005",
            "0.8": "1",
            "0": "1e-06",
        }.items():
            problem = self.report("emit", "event.weight_grad", f"rate={given}", "--arch", "sm_90a")["problem"]
            self.assertEqual(problem.partition(" rate=")[2], kept)

    def test_drawn_targets_take_no_more_than_modest_mail(self):
        problem = (
            "event.random_scatter n_pre=1000000 n_conn=10000 shared=true config=strategy=mail,parts=128,slices=128"
        )
        self.fails(
            2, "would take the memory that drawing the targets saves", "emit", *problem.split(), "--arch", "sm_90a"
        )

    @unittest.skipUnless(DEVICE == "cuda", "the simulator has small cases of each")
    def test_large_networks_without_a_plain_table(self):
        shape = "n_pre=30001 nnz=9000001"
        for op in "csr_scatter", "csr_gather", "csr_weight_grad B=3":
            self.check(f"{op} {shape}")
        for op in "send", "stdp_pre", "stdp_post":
            self.check(f"{op} {shape} with=offsets")
        self.check("transpose n_pre=30001 n_conn=300", 1)
        for op in "random_scatter", "random_gather", "random_weight_grad":
            self.check(f"{op} n_pre=30001 n_conn=301 shared=true distinct=true autapses=false")
        self.check("scatter n_pre=30001 n_conn=301 with=layout ascending=true config=sorted=true")

    def test_the_default_for_a_large_batch_needs_no_mail(self):
        problem = "event.scatter B=32 n_pre=1000000 n_conn=1000 rate=0.1"
        self.assertNotIn("mail", self.report("emit", *problem.split(), "--arch", "sm_90a")["config"])
