"""The Gated DeltaNet-2 ops against NumPy, under each strategy."""

import tempfile
import unittest
from itertools import pairwise, product

import numpy as np
import pytest

from tests.families.gdn2.delta_rule import by_chunks, by_tokens
from tests.support.harness import DEVICE, Case, load, narrow, widen

pytestmark = pytest.mark.devices("cpu", "sim", "cuda")

FOLDER = tempfile.TemporaryDirectory()
RNG = np.random.default_rng(6)
SIX = ("query", "key", "value", "erase", "write", "log_decay")
TOLERANCES = {"f4": (2e-5, 4e-5), "f2": (1e-3, 1.5e-3), "bf16": (6e-3, 1e-2)}

# On the simulator, tests of one shape share their kernels: whole configs keep those the same at every length.
STRATEGIES = {
    "cpu": ("scan",),
    "sim": (
        "scan,warps=2,lanes=8,run=4",
        "split,warps=2,columns=32,fused=false,feeders=2,stages=3,pieces=32",
        "chunked,warps=2,columns=16,fused=true,feeders=2,stages=3",
    ),
    "cuda": ("scan", *(f"{it},fused={fused}" for fused in ("false", "true") for it in ("split,pieces=32", "chunked"))),
}[DEVICE]
SIM = DEVICE == "sim"
TWO_STRATEGIES, SPLIT, FUSED = (STRATEGIES[:2], STRATEGIES[1:2], STRATEGIES[2:]) if SIM else [STRATEGIES] * 3
HEADS = 1 if SIM else 2


def noise(*shape):
    return RNG.normal(size=shape)


def inputs(dtype, rows, tokens, heads=HEADS, groups=HEADS, channels=48, columns=40, cuts=None):
    """Those of gdn2.backward. Channels forget at rates from 0.001 to 1 a token."""
    key, gates = noise(rows, tokens, groups, channels), (rows, tokens, heads, channels)
    values, states = (rows, tokens, heads, columns), (len(cuts) - 1 if cuts else rows, heads, channels, columns)
    halves = {
        "query": noise(*key.shape),
        "key": key / np.linalg.norm(key, axis=-1, keepdims=True),
        "value": noise(*values),
        "erase": RNG.uniform(0, 1.5, gates),
        "write": RNG.uniform(0, 1, values),
        "grad_output": noise(*values),
    }
    singles = {
        "log_decay": -RNG.uniform(0, 1, gates) * np.geomspace(1e-3, 1, channels),
        "initial_state": noise(*states),
        "grad_final_state": noise(*states),
    }
    return (
        {name: narrow(x, dtype) for name, x in halves.items()}
        | {name: narrow(x, "f4") for name, x in singles.items()}
        | ({"cu_seqlens": np.array(cuts, "i4")} if cuts else {})
    )


def without(tensors, *prefixes):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


def packed(tensors):
    """With the rows of the batch as sequences in one row."""
    rows, tokens = tensors["key"].shape[:2]
    own = {name: x if "state" in name else x.reshape(1, -1, *x.shape[2:]) for name, x in tensors.items()}
    return own | {"cu_seqlens": np.arange(rows + 1, dtype="i4") * tokens}


def with_f32_gates(tensors):
    return tensors | {name: RNG.uniform(0, 1, tensors[name].shape).astype("f4") for name in ("erase", "write")}


def by_head(tensors):
    """Gated DeltaNet's inputs, from the gates of the first channel."""
    gates = {"beta": tensors["erase"][..., 0], "log_decay": tensors["log_decay"][..., 0]}
    return without(tensors, "erase", "write") | gates


def formula(tensors, l2norm=False, scale=None):
    """Every output of the forward and backward ops, in float64."""
    if "beta" in tensors:
        beta, decay = (widen(tensors[name])[..., None] for name in ("beta", "log_decay"))
        ones = np.ones(tensors["key"].shape[-1])
        wide = {"erase": beta * ones, "write": beta, "log_decay": decay * ones}
        found = formula(without(tensors, "beta") | wide, l2norm, scale)
        of_beta = found.pop("grad_erase").sum(-1) + found.pop("grad_write").sum(-1)
        return found | {"grad_beta": of_beta, "grad_log_decay": found["grad_log_decay"].sum(-1)}
    x = {name: widen(tensor) for name, tensor in tensors.items()}
    rows, tokens, heads, channels = x["erase"].shape
    scale, members = scale or channels**-0.5, heads // x["key"].shape[2]
    lengths = {n: np.sqrt((x[n] ** 2).sum(-1, keepdims=True) + 1e-6) if l2norm else 1 for n in ("query", "key")}
    query, key = (np.repeat(x[name] / lengths[name], members, 2) for name in lengths)
    seen = scale * query, key, -x["erase"] * key, np.exp(x["log_decay"]), x["write"] * x["value"]
    if "cu_seqlens" in tensors:
        sequences = [(0, slice(*ends)) for ends in pairwise(tensors["cu_seqlens"])]
    else:
        sequences = [(row, slice(tokens)) for row in range(rows)]
    zeros = np.zeros((len(sequences), heads, channels, x["value"].shape[3]))
    first, grad_last = x.get("initial_state", zeros), x.get("grad_final_state", zeros)

    output, last, grad_first, grads = np.zeros_like(x["value"]), zeros.copy(), zeros.copy(), [0 * y for y in seen]
    for s, where in enumerate(sequences):
        for h in range(heads):
            at = (*where, h)
            found = by_tokens(*(y[at] for y in seen), first[s, h], x["grad_output"][at], grad_last[s, h])
            output[at], last[s, h], *of_seen, grad_first[s, h] = found
            for grad, part in zip(grads, of_seen, strict=True):
                grad[at] = part

    def gathered(name, grad):
        grad, unit = grad.reshape(*x[name].shape[:3], members, channels).sum(3), x[name] / lengths[name]
        return (grad - l2norm * unit * (unit * grad).sum(-1, keepdims=True)) / lengths[name]

    of_query, of_key, of_probe, of_log_decay, of_news = grads
    return {
        "output": output,
        "final_state": last,
        "grad_query": gathered("query", scale * of_query),
        "grad_key": gathered("key", of_key - x["erase"] * of_probe),
        "grad_value": of_news * x["write"],
        "grad_erase": -key * of_probe,
        "grad_write": of_news * x["value"],
        "grad_log_decay": of_log_decay,
        "grad_initial_state": grad_first,
    }


def activated(gate, x, a_log):
    """A log decay, and its slopes along x and a_log. By logarithms, in which no rate overflows."""
    x, a_log = x.clip(-1e250, 1e250), a_log.clip(-500, 1e100)
    with np.errstate(all="ignore"):
        if gate == "softplus":
            log_decay = -np.exp(a_log + np.where(x < -30, x, np.log(np.logaddexp(0, x))))
            return log_decay, -np.exp(a_log - np.logaddexp(0, -x)), log_decay
        z = np.sign(x) * np.exp(a_log + np.log(np.abs(x)))
        slope = -5 * np.exp(a_log - np.logaddexp(0, z) - np.logaddexp(0, -z))
        return -5 / (1 + np.exp(-z)), slope, x * slope


class DeltaNet(Case):
    @classmethod
    def setUpClass(cls):
        cls.database = f"{FOLDER.name}/kiln.db"

    def call(self, op, tensors, want=(), strategy=None, **settings):
        words = [f"gdn2.{op}", *(f"{name}={value}" for name, value in settings.items())]
        words += [f"config=strategy={strategy}"] if strategy and DEVICE != "cpu" else []
        self.kiln(*self.run_words(" ".join(words), tensors), *(["--want", ",".join(want)] if want else []))
        return load(self.out)

    def assert_close(self, got, wanted, tolerance, name=""):
        """What is too small for its dtype may be 0."""
        lost = 6e-8 * got.size**0.5 if got.dtype == "f2" else 1e-36
        self.assertEqual(got.shape, wanted.shape, name)
        self.assertLessEqual(np.linalg.norm(widen(got) - wanted), tolerance * np.linalg.norm(wanted) + lost, name)

    def check(self, tensors, strategies=STRATEGIES, magnified=1, wanted=None, parts=1, **settings):
        """Each of so many equal `parts` of a result must be accurate by itself. Gives the last results."""
        dtype = {"f": f"f{tensors['key'].itemsize}", "i": "bf16"}[tensors["key"].dtype.kind]
        wanted = wanted or formula(tensors, **settings)
        for strategy in ("scan",) if dtype == "f4" else strategies:
            with self.subTest(strategy):
                found = self.call("forward", without(tensors, "grad_"), ["final_state"], strategy, **settings)
                optional = [name for name in ("grad_initial_state", "grad_a_log") if name in wanted]
                found |= self.call("backward", tensors, optional, strategy, **settings)
                self.assertEqual(found.keys(), wanted.keys())
                for name, got in found.items():
                    tolerance = magnified * TOLERANCES[dtype]["grad_" in name]
                    self.assertEqual(got.shape, wanted[name].shape, name)
                    for pair in zip(*(np.split(x.ravel(), parts) for x in (got, wanted[name])), strict=True):
                        self.assert_close(*pair, tolerance, name)
        return found


class Algebra(unittest.TestCase):
    def test_chunks_agree_with_tokens(self):
        for rate in 0, 0.1, 20, 1e4:
            query, key, probe = noise(3, 48, 7) / 4
            given = query, key, probe, np.exp(-rate * RNG.uniform(size=(48, 7)) ** 4)
            given += noise(48, 5), noise(7, 5), noise(48, 5), noise(7, 5)
            for got, wanted in zip(by_chunks(*given), by_tokens(*given), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-8, atol=1e-12 * np.abs(wanted).max())

    def test_gradients_match_differences(self):
        tensors = {name: widen(x) for name, x in inputs("f4", 1, 9, 4, 2, 5, 3).items()}
        grads = formula(tensors, l2norm=True)

        def loss(name, step):
            found = formula({**tensors, name: tensors[name] + step}, l2norm=True)
            return sum(np.sum(found[result] * tensors[f"grad_{result}"]) for result in ("output", "final_state"))

        for name in (*SIX, "initial_state"):
            step = 1e-6 * noise(*tensors[name].shape)
            slope = (loss(name, step) - loss(name, -step)) / 2
            self.assertAlmostEqual(slope / np.sum(step * grads[f"grad_{name}"]), 1, 5, name)


class Sequences(DeltaNet):
    def test_lengths_around_a_chunk_and_a_span(self):
        for tokens in 0, 1, 17, 64, 65, 144:
            self.check(inputs("bf16", 2, tokens))

    def test_every_decay(self):
        def decaying(*arguments):
            tensors, extremes = inputs(*arguments), [0, -1e-3, -6, -20, -100, -1e4]
            shape = tensors["log_decay"].shape[1:]
            rates = 0, -6, -20, -1e4, -np.inf, RNG.choice(extremes, shape[-1]), RNG.choice(extremes, shape)
            return tensors | {"log_decay": np.stack([np.full(shape, rate, "f4") for rate in rates])}

        for dtype in "bf16", "f4":
            self.check(decaying(dtype, 7, 70), parts=7)
        self.check(packed(decaying("f2", 7, 70, 2 * HEADS, HEADS)), SPLIT, parts=7, l2norm=True)
        tensors = by_head(decaying("bf16", 7, 70))
        tensors["grad_final_state"] /= 50  # or the last token's one sum, which may cancel, would be all of grad_beta
        self.check(tensors, FUSED, parts=7, l2norm=True)

    def test_every_rate_of_a_raw_decay(self):
        """A head for each a_log. Under softplus, some raw gates make up for the rate, and leave a mild decay."""
        a_log = np.array([-np.inf, -200, 0.5, 31, 33, 87.5, 89, 120, 800, np.inf], "f4")
        tensors, mild = inputs("f4", 1, 9, len(a_log), 1, 8, 4), np.abs(a_log) < 1000
        raw = np.round(16 * noise(*tensors["erase"].shape)) / 8 + 1 / 16
        raw[:, 3, :, :4] = -np.inf, np.inf, -1e30, 1e30
        for gate, x in ("sigmoid", raw), ("softplus", raw - np.where(mild, a_log, 0)[:, None]):
            with self.subTest(gate):
                log_decay, slope, along_a_log = activated(gate, x, a_log[:, None].astype(float))
                wanted = formula(tensors | {"log_decay": log_decay})
                grad = wanted["grad_log_decay"]
                wanted["grad_log_decay"] = grad * np.where(grad == 0, 0, slope)
                wanted["grad_a_log"] = (grad * np.where(grad == 0, 0, along_a_log)).sum((0, 1, 3))
                self.check(tensors | {"log_decay": x.astype("f4"), "a_log": a_log}, wanted=wanted, decay_gate=gate)
        given = tensors | {"log_decay": np.zeros_like(raw, "f4"), "a_log": a_log}
        for bound in -5, -1e300:
            found = self.call(
                "backward", given, ["grad_initial_state", "grad_a_log"], decay_gate="sigmoid", lower_bound=bound
            )
            self.assertEqual([name for name, x in found.items() if not np.isfinite(x).all()], [])

    def test_one_key_repeated_and_erased_in_full(self):
        """Each update is then a small difference, and a series for the inverse would lose every digit."""
        tensors = inputs("bf16", 2, 70)
        tensors["key"] = np.broadcast_to(tensors["key"][:, :1], tensors["key"].shape)
        tensors["erase"] = narrow(np.ones(tensors["erase"].shape), "bf16")
        self.check(tensors, magnified=2)

    def test_reflections_that_never_fade(self):
        """With erase = 2 no error dies away. That of chunks stays near what rounding the keys alone would do."""
        tensors = inputs("bf16", 1, 256)
        tensors["erase"] = narrow(np.full(tensors["erase"].shape, 2), "bf16")
        tensors["log_decay"] *= 0
        self.check(tensors, STRATEGIES[:1])
        keys, wanted = widen(tensors["key"]), formula(tensors)
        shaken = formula({**tensors, "key": keys * (1 + RNG.uniform(-1, 1, keys.shape) / 256)})
        for strategy in STRATEGIES[1:]:
            found = self.call("forward", without(tensors, "grad_"), ["final_state"], strategy)
            for name, got in (found | self.call("backward", tensors, ["grad_initial_state"], strategy)).items():
                moved = np.linalg.norm(shaken[name] - wanted[name]) / np.linalg.norm(wanted[name])
                self.assert_close(got, wanted[name], 1.5 * moved, name)

    def test_a_long_sequence_with_little_decay(self):
        if DEVICE == "cuda":
            self.check(inputs("bf16", 1, 4096, 1, 1, 128, 128))
        else:
            self.check(inputs("bf16", 1, 2048), SPLIT)

    def test_packed_with_grouped_heads_and_l2norm(self):
        for cuts in [0, 0, 1, 1, 1, 66, 82, 150, 150], [0, 64, 128], [0, 0, 0], [0]:
            tensors = inputs("f2", 1, cuts[-1], 2 * HEADS, HEADS, cuts=cuts)
            tensors["key"] = narrow(3 * noise(*tensors["key"].shape), "f2")
            self.check(tensors, TWO_STRATEGIES, l2norm=True, scale=0.5)

    def test_an_empty_sequence_after_the_last_of_all_pieces(self):
        self.check(inputs("f2", 1, 512, 2 * HEADS, HEADS, cuts=[0, 448, 512, 512]), SPLIT, l2norm=True)

    def test_a_summary_is_the_state_beside_a_transition(self):
        """Keys are short and decays mild, so that the transition is far from zero."""
        tensors = without(inputs("bf16", 2, 80), "initial_state", "grad_final_state")
        tensors |= {"key": narrow(widen(tensors["key"]) / 2, "bf16"), "log_decay": tensors["log_decay"] / 50}
        given = noise(2, HEADS, 48, 88).astype("f4")
        wide = {name: np.pad(tensors[name], [(0, 0)] * 3 + [(0, 48)]) for name in ("value", "write", "grad_output")}
        identity = np.broadcast_to(np.eye(48, 88, 40), given.shape)
        wanted = formula(tensors | wide | {"initial_state": identity, "grad_final_state": given})
        for strategy in TWO_STRATEGIES:
            found = self.call("forward", without(tensors, "grad_"), ["summary"], strategy)
            summary = found.pop("summary")
            for part in np.s_[..., :40], np.s_[..., 40:]:
                self.assert_close(summary[part], wanted["final_state"][part], TOLERANCES["bf16"][0])
            for name, got in (found | self.call("backward", tensors | {"grad_summary": given}, (), strategy)).items():
                self.assert_close(got, wanted[name][..., : got.shape[-1]], TOLERANCES["bf16"]["grad_" in name], name)

    def test_gates_in_f32_beside_halves(self):
        tensors = with_f32_gates(inputs("bf16", 1, 35, 1, 1, 40, 256))
        self.check(tensors, ["chunked,warps=8,columns=32,fused=true"])

    def test_the_least_and_greatest_widths_with_no_states(self):
        def stateless(*arguments):
            return without(inputs(*arguments), "initial_state", "grad_final_state")

        self.check(stateless("f4", 1, 19, 1, 1, 1, 3))
        tensors = with_f32_gates(stateless("bf16", 1, 19, 1, 1, 256, 256))
        wanted = formula(tensors)
        found = self.check(tensors, ["scan"] if DEVICE == "cpu" else ["chunked", "scan"], wanted=wanted)
        for name in "grad_erase", "grad_write":
            self.assertEqual(found[name].dtype, "f4")
            self.assert_close(found[name], wanted[name], TOLERANCES["f4"][1], name)

    def test_boundary_states(self):
        tensors = inputs("bf16", 2, 70)
        wanted = formula(tensors)
        before = [formula({n: x if "state" in n else x[:, :t] for n, x in tensors.items()}) for t in (0, 32, 64, 70)]
        for strategy in SPLIT:
            saved = self.call("forward", without(tensors, "grad_"), ["boundary_states"], strategy, chunk=32)
            self.assert_close(saved["boundary_states"], np.stack([x["final_state"] for x in before], 2), 6e-3)
            given = without(tensors | saved, "output", "initial_state")
            config = strategy.replace("fused=false", "fused=true") + ",span=32"
            for name, got in self.call("backward", given, (), config, chunk=32).items():
                self.assert_close(got, wanted[name], 1e-2, name)

    @unittest.skipIf(SIM, "it would take minutes")
    def test_more_heads_than_a_grid_has_rows(self):
        tensors = inputs("bf16", 3, 2, 2, 2, *((32, 8) if DEVICE == "cuda" else (4, 2)))
        wanted, many = formula(tensors), {name: np.tile(x, (11000, 1, 1, 1)) for name, x in tensors.items()}
        for strategy in STRATEGIES:
            found = self.call("forward", without(many, "grad_"), ["final_state"], strategy)
            for name, got in (found | self.call("backward", many, (), strategy)).items():
                self.assert_close(got, np.tile(wanted[name], (11000, 1, 1, 1)), 1e-2, name)


class Padding(DeltaNet):
    def test_tokens_outside_every_sequence_give_zeros(self):
        for cuts in [3, 3, 20, 27], [5, 5], [7]:
            tensors = inputs("f2", 1, 40, 2 * HEADS, HEADS, cuts=cuts)
            outside, wanted = np.r_[: cuts[0], cuts[-1] : 40], formula(tensors, l2norm=True, scale=0.5)
            for name in (*SIX, "grad_output"):
                tensors[name][:, outside] = np.nan
            self.check(tensors, TWO_STRATEGIES, wanted=wanted, l2norm=True, scale=0.5)

    def assert_causal(self, dtype, huge, strategies, rule=dict, **settings):
        """Each row has another kind of leftovers, from another token of a chunk on."""
        every = tuple(name for name in rule(inputs(dtype, 1, 1)) if name in (*SIX, "beta"))
        kinds = list(product([every, *((name,) for name in every)], [np.nan, np.inf, -np.inf, huge]))
        clean = without(rule(inputs(dtype, len(kinds), 50)), "grad_")
        dirty, firsts = {name: x.copy() for name, x in clean.items()}, 17 + np.arange(len(kinds)) % 15
        for row, (names, value) in enumerate(kinds):
            for name in names:
                where = np.s_[row, firsts[row] :] if names == every else (row, firsts[row], 0, 37)[: clean[name].ndim]
                dirty[name][where] = narrow(np.array(value), "f4" if name == "log_decay" else dtype)
        with np.errstate(all="ignore"):
            exact = formula(dirty | {"grad_output": clean["value"]}, **settings)["output"]
        lost, shows = ~np.isfinite(exact), [value != huge for _, value in kinds]
        earlier = np.arange(50) < firsts[:, None]
        for strategy in strategies:
            with self.subTest(dtype=dtype, strategy=strategy):
                before, after = (self.call("forward", x, ["final_state"], strategy, **settings) for x in (clean, dirty))
                np.testing.assert_array_equal(widen(after["output"])[earlier], widen(before["output"])[earlier])
                np.testing.assert_array_equal(~np.isfinite(widen(after["output"]))[shows], lost[shows])

    def test_no_token_changes_an_earlier_output(self):
        self.assert_causal("bf16", 3e38, STRATEGIES)
        self.assert_causal("f2", 6e4, SPLIT)
        self.assert_causal("bf16", 3e38, FUSED, by_head, l2norm=True)

    def test_tokens_that_no_gradient_reaches_take_no_part(self):
        """The ends differ by head, and the last head's final state has a gradient in one element."""
        tensors = inputs("f2", 3, 150, 2, 1)
        tensors["grad_final_state"][:] = 0
        tensors["grad_final_state"][2, 1, 5, 7] = 1
        ends = {(0, 0): 21, (0, 1): 149, (1, 0): 64, (1, 1): 0, (2, 0): 70, (2, 1): 9}
        for (row, head), end in ends.items():
            tensors["grad_output"][row, end:, head] = 0
        tensors["grad_output"][2, 69, 0, :-1] = 0
        wanted = formula(packed(tensors), l2norm=True)
        for ((row, head), end), name in product(list(ends.items())[:-1], SIX[2:]):
            tensors[name][row, end:, head] = np.nan
        for row, name in product(range(2), SIX[:2]):  # which the heads share
            tensors[name][row, max(ends[row, 0], ends[row, 1]) :] = np.nan
        for strategy in TWO_STRATEGIES:
            for name, got in self.call(
                "backward", packed(tensors), ["grad_initial_state"], strategy, l2norm=True
            ).items():
                self.assert_close(got, wanted[name], TOLERANCES["f2"][1], name)
                self.assertFalse(widen(got)[wanted[name] == 0].any(), name)


class Steps(DeltaNet):
    def test_steps_continue_a_sequence_in_their_slots(self):
        tensors, slots = inputs("f4", 3, 7, 4, 2), np.array([4, -1, 0], "i4")
        wanted, pool = formula(tensors, l2norm=True), narrow(noise(5, 4, 48, 40), "f4")
        pool[[4, 0]] = tensors["initial_state"][[0, 2]]
        wanted["output"][1], state = 0, pool
        for tokens in slice(0, 1), slice(1, 7):
            given = {name: tensors[name][:, tokens] for name in SIX}
            found = self.call("step", {**given, "state": state, "slots": slots}, l2norm=True)
            self.assert_close(found["output"], wanted["output"][:, tokens], 2e-5)
            self.assertFalse(found["output"][1].any())
            state = found["state"]
        self.assert_close(state[[4, 0]], wanted["final_state"][[0, 2]], 2e-5)
        np.testing.assert_array_equal(state[1:4], pool[1:4])


class Refusals(DeltaNet):
    def refused(self, message, problem, tensors):
        self.fails(2, message, *self.run_words(f"gdn2.{problem}", tensors))

    def test_bad_cu_seqlens(self):
        tensors = without(inputs("f4", 1, 9, cuts=[0, 4, 9]), "grad_")
        for cuts, message in (
            ([-1, 4, 9], "cu_seqlens[0] = -1 is out of range"),
            ([0, -4, 9], "cu_seqlens[1] = -4 is less than the entry before it"),
            ([0, 4, 10], "cu_seqlens[2] = 10 is out of range"),
            ([0, 4, 2**31 - 1], "expected 0 to T"),
        ):
            self.refused(message, "forward", {**tensors, "cu_seqlens": np.array(cuts, "i4")})
        self.refused("not offered with cu_seqlens", "forward with=boundary_states", tensors)
        two_rows = {**without(inputs("f4", 2, 9), "grad_"), "cu_seqlens": tensors["cu_seqlens"]}
        self.refused("packs all sequences into one row", "forward", two_rows)

    def test_bad_slots(self):
        tensors = {**without(inputs("f4", 2, 1, 2, 2), "grad_", "initial"), "state": np.zeros((3, 2, 48, 40), "f4")}
        for slots, message in ([0, 3], "slots[1] = 3 is out of range"), ([-2, 0], "slots[0]"), ([1, 1], "slot too"):
            self.refused(message, "step", {**tensors, "slots": np.array(slots, "i4")})
        self.refused("pool=1, but with no slots", "step", {**tensors, "state": tensors["state"][:1]})

    def test_shapes_and_dtypes(self):
        self.refused("Hq=2 heads, which must divide H=3", "forward", without(inputs("f4", 1, 2, 3, 2), "grad_"))
        self.refused("takes no initial_state", "forward with=summary", without(inputs("f4", 1, 2), "grad_"))
        self.refused("K=257", "backward", inputs("f4", 1, 2, channels=257))
        tensors = inputs("f2", 1, 2)
        self.refused("log_decay is bf16", "backward", {**tensors, "log_decay": narrow(tensors["log_decay"], "bf16")})
        self.refused(
            "write is bf16 but value is f16", "backward", {**tensors, "write": narrow(tensors["write"], "bf16")}
        )
