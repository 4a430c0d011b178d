"""Gated DeltaNet-2 configs that would never win must be right too. Each sample covers pairs of knob values."""

import unittest

import pytest

from tests.support.harness import AMPERE, DEVICE, SAMPLE, FamilyConfigs

pytestmark = pytest.mark.devices("sim", "cuda")

FEW = max(SAMPLE // 3, 1)
KDA = "tied=true beta_gate=twice_sigmoid decay_gate=softplus decay_dtype=bf16"
LEARNT = "with=a_log,dt_bias,grad_a_log,grad_dt_bias"


class Configs(FamilyConfigs):
    family = "gdn2"

    def test_rings_that_go_round_many_times(self):
        self.check("forward B=1 T=243 H=1 K=72 V=136 dtype=bf16 chunk=48 with=boundary_states config=strategy=chunked")

    def test_records_that_overwrite_the_last_ones_with_raw_gates(self):
        config = "strategy=chunked,warps=1,columns=16,fused=false,stages=2,span=64,crew=2"
        self.check(f"backward B=2 T=70 H=2 Hq=1 K=40 V=24 l2norm=true {KDA} {LEARNT} config={config}")

    def test_a_block_with_whole_rows_finishes_the_norms_and_the_raw_decays(self):
        problem = f"backward S=5 T=150 H=2 K=40 V=24 l2norm=true {KDA} {LEARNT},cu_seqlens"
        self.check(f"{problem} config=strategy=chunked,crew=4", 1)

    def test_a_block_of_the_gradients_takes_several_spans_and_passes_over_empty_ones(self):
        problem = f"backward S=60 T=300 H=9 K=40 V=8 l2norm=true {KDA} {LEARNT},cu_seqlens"
        self.check(f"{problem} config=strategy=chunked,warps=1,fused=false,stages=2,span=64,crew=2", 1)

    @unittest.skipUnless(DEVICE == "cuda", "races need a real card's queues")
    def test_a_crowded_card_gives_every_ring_the_same_results(self):
        problem = "gdn2.backward B=8 T=2048 H=16 dtype=bf16 config=strategy=chunked,fused=false,span=64,crew=4"
        trials = self.report("tune", *problem.split(), "--effort", "exhaustive", "--device", DEVICE)["trials"]
        self.assertGreater(len(trials), 1)
        self.assertEqual([trial for trial in trials if trial["rejection"]], [])

    def test_packed_sequences_with_gates_of_each_kind_on_ampere(self):
        problem = "backward S=5 T=139 H=2 Hq=1 K=136 V=72 dtype=f16 write_dtype=f32 decay_per=head with=cu_seqlens"
        self.check(f"{problem} config=strategy=chunked,fused=false", FEW, AMPERE)

    def test_narrow_and_raw_gates(self):
        if DEVICE == "cuda":
            self.check(f"backward B=2 T=70 H=2 Hq=1 K=40 V=72 l2norm=true {KDA} {LEARNT} config=strategy=chunked", FEW)
        gdn = "dtype=f16 tied=true erase_dtype=f32 decay_per=head decay_gate=softplus v_first=true"
        split = "config=strategy=split,fused=true,pieces=8"
        self.check(
            f"backward S=4 T=270 H=2 K=32 {gdn} {LEARNT},cu_seqlens,initial_state,grad_initial_state {split}", FEW
        )
        narrow = "erase_per=head write_per=head decay_gate=sigmoid"
        self.check(f"backward B=1 T=70 H=2 K=21 V=6 dtype=f32 l2norm=true {narrow} with=boundary_states", FEW)

    def test_pools(self):
        pooled = "H=2 K=72 V=40 tied=true state_dtype=bf16 v_first=true with=cu_seqlens,state,slots"
        self.check(f"forward S=4 pool=3 T=70 {pooled} config=strategy=split,pieces=8", FEW)
        if DEVICE == "cuda":
            self.check(f"forward S=4 pool=3 T=70 {pooled} config=strategy=chunked", FEW)
        self.check(f"step S=3 T=8 D=3 pool=8 decay_per=head {pooled},accepted", FEW)

    def test_scans(self):
        self.check("forward B=2 T=21 H=2 K=37 V=68 dtype=f32 chunk=5 with=initial_state,boundary_states", FEW)
        if DEVICE == "cuda":
            self.check("backward B=1 T=70 H=2 K=20 V=36 dtype=f32 with=boundary_states,grad_initial_state", FEW)

    def test_summaries(self):
        self.check("forward S=3 T=21 H=2 K=6 V=12 dtype=f32 v_first=true with=cu_seqlens,summary", FEW)
        if DEVICE == "cuda":
            for config in "chunked", "split,pieces=8":
                self.check(f"backward B=1 T=300 H=2 K=136 V=72 tied=true with=grad_summary config=strategy={config}")

    def test_misaligned_halves(self):
        self.check("backward B=1 T=40 H=2 Hq=1 K=24 V=16 dtype=f16 align=2 with=grad_final_state,grad_initial_state", 1)

    def test_steps(self):
        self.check("step B=5 pool=4 T=3 H=2 K=128 V=72 dtype=bf16 with=slots")
        self.check("step B=3 pool=3 T=1 H=6 K=256 V=248 dtype=f16 erase_dtype=f32 with=slots config=ahead=4", 1)

    def test_a_sequence_is_split_by_default_only_where_the_card_would_be_idle(self):
        for shape, strategy in ("B=1 T=32768 H=4", "split"), ("B=8 T=4096 H=16", "chunked"):
            self.assertIn(f"strategy={strategy}", self.report("emit", "gdn2.forward", *shape.split())["config"])

    def test_defaults_fit_every_card(self):
        for arch in "sm_80", "sm_86", "sm_90a", "sm_120":
            config = self.report("emit", "gdn2.backward", "K=256", "dtype=bf16", "--arch", arch)["config"]
            self.assertIn("strategy=chunked", config)
