"""The event ops against NumPy. Where a test names the strategies, it runs under each."""

import numpy as np
import pytest

from tests.families.event.networks import RANDOM, Event, noise, not_simulated, of_kernels, strategies, table
from tests.support.harness import DEVICE, narrow, widen

pytestmark = pytest.mark.devices("cpu", "sim", "cuda")


ODD = 1403, 53, 777  # n_pre, n_conn and n_post of the tests that need no others
SMALL = "slices=2,parts=4,block=256"


def scatter(drive, weight, indices, n_post):
    real = indices >= 0
    amounts = [(row[:, None] * weight * real)[real] for row in np.atleast_2d(drive)]
    return np.reshape([np.bincount(indices[real], row, n_post) for row in amounts], (*drive.shape[:-1], n_post))


def picked(post, indices):
    return post[..., indices] * (indices >= 0)


class Table(Event):
    def scatter(self, settings, **tensors):
        return self.run_op(f"event.scatter {settings}", **tensors)["post"]

    def layout(self, indices, n_post):
        layout = self.run_op(f"event.prepare n_post={n_post}", indices=indices)["layout"]
        self.assertLessEqual(layout.nbytes, indices.nbytes)
        return layout


class Scatter(Table):
    def test_counts_are_exact_from_silence_to_every_synapse_on_one_target(self):
        (n_pre, n_conn, n_post), weight = ODD, np.float32([0.6])
        spikes = np.stack([np.zeros(n_pre, bool), RANDOM.random(n_pre) < 0.05, np.ones(n_pre, bool)])
        sliced = "slices,sorted=true", "slices,sorted=false", "mail"
        configs = strategies(*(f"{name},{SMALL}" for name in sliced), "rows")
        for indices in table(n_pre, n_conn, n_post), np.full((n_pre, n_conn), n_post - 1, np.int32):
            exact = (scatter(spikes, 1, indices, n_post) * widen(weight)).astype("f4")
            tensors = {"spikes": spikes, "weight": weight, "indices": indices, "layout": self.layout(indices, n_post)}
            for config in configs:
                with self.subTest(config):
                    np.testing.assert_array_equal(self.scatter(f"n_post={n_post} {config}", **tensors), exact)
        self.assertGreater(exact.max(), 65535 * 0.6)

    @of_kernels
    def test_a_layout_serves_a_weight_for_each_synapse_of_ascending_rows(self):
        indices, weight, spikes = np.sort(table(*ODD)), noise(*ODD[:2]), RANDOM.random(1403) < 0.9
        indices[7], indices[8] = -1, 400
        tensors = {"spikes": spikes, "weight": weight, "indices": indices, "layout": self.layout(indices, 777)}
        (config,) = strategies("slices,sorted=true,slices=4,parts=2,block=256")
        got = self.scatter(f"n_post=777 ascending=true {config}", **tensors)
        self.assert_close(got, scatter(spikes, widen(weight), indices, 777))

    @of_kernels
    def test_the_sums_of_a_large_network_keep_their_bound(self):
        """A hub takes most hits, and the other targets so few that the bound is within the tolerance."""
        indices, spikes = table(2000, 140, 3000), np.arange(2000) < 600
        indices[:, 16:], weight = 0, np.full(indices.shape, 0.6, "f4")
        hits, exact = (scatter(spikes, x, indices, 3000) for x in (1, widen(weight)))
        for config in strategies("slices,slices=2,parts=1", "mail,slices=4,parts=4"):
            got = self.scatter(f"n_post=3000 {config}", spikes=spikes, weight=weight, indices=indices)
            self.assertTrue((abs(got - exact) <= (hits + 2) * 2**-24 * exact).all(), config)

    @of_kernels
    def test_i64_indices_and_a_weight_of_rank_0(self):
        indices, spikes, weight = table(*ODD), RANDOM.random(1403) < 0.5, np.array(0.5, "f4")
        tensors = {"weight": weight, "indices": indices.astype("i8"), "layout": self.layout(indices.astype("i8"), 777)}
        np.testing.assert_array_equal(tensors["layout"], self.layout(indices, 777))
        (config,) = strategies("slices,sorted=true,slices=4,parts=1,block=256")
        got = self.scatter(f"n_post=777 {config}", spikes=spikes, **tensors)
        np.testing.assert_array_equal(got, scatter(spikes, 0.5, indices, 777))
        back = self.run_op("event.gather", post=got, weight=weight, indices=tensors["indices"])["pre"]
        np.testing.assert_array_equal(back, 0.5 * picked(got, indices).sum(-1))

    @of_kernels
    def test_dtypes(self):
        indices, values = table(70, 1, 40, padding=0), RANDOM.choice([0, -0.0, 2, 128], 70)
        for dtype, spike_dtype, binary, shape in [
            ("bf16", "bf16", True, (70, 1)),
            ("f2", "u1", False, (70, 1)),
            ("f8", "f4", False, (1,)),
        ]:
            weight, spikes = noise(*shape, dtype=dtype), narrow(values, spike_dtype)
            got = self.scatter(f"n_post=40 binary={binary}", spikes=spikes, weight=weight, indices=indices.astype("u2"))
            self.assert_close(got, scatter(values != 0 if binary else values, widen(weight), indices, 40), dtype)

    def test_empty_extents(self):
        extents = (0, *ODD), (2, 0, 3, 5), (2, 4, 0, 5), (2, 4, 3, 0)
        for batch, n_pre, n_conn, n_post in extents[2:3] if DEVICE == "cpu" else extents:
            indices, weight = np.full((n_pre, n_conn), -1, np.int32), np.float32([np.inf])
            spikes, post = np.ones((batch, n_pre), bool), noise(batch, n_post)
            config = "" if batch else strategies(f"slices,{SMALL}")[0]
            got = self.scatter(f"n_post={n_post} {config}", spikes=spikes, weight=weight, indices=indices)
            np.testing.assert_array_equal(got, np.zeros((batch, n_post)))
            got = self.run_op("event.gather", post=post, weight=weight, indices=indices)["pre"]
            np.testing.assert_array_equal(got, np.zeros((batch, n_pre)))
            got = self.run_op("event.weight_grad shared=true", spikes=spikes, grad_post=post, indices=indices)
            self.assertEqual(got["grad_weight"], 0)


class Graded(Table):
    """Graded spikes and a weight for each synapse, added to `post`. The tests share a kernel for each strategy."""

    PRE, CONN, POST = 200, 100, 2051
    CONFIGS = (
        ("rate=1", "slices,adder=exchange,slices=2,parts=4"),
        ("rate=0.001", "mail,parts=8,slices=4,block=256"),
        ("", "rows"),
        ("rate=1 deterministic=true", "ordered,slices=2,parts=2"),
    )

    def problems(self):
        chosen = [""] if DEVICE == "cpu" else [f"{hints} {strategies(name)[0]}" for hints, name in self.CONFIGS]
        return [f"event.scatter binary=false accumulate=true {settings}" for settings in chosen]

    def test_from_two_spikes_to_a_burst_and_silent_rows_are_not_read(self):
        indices, weight, old = table(self.PRE, self.CONN, self.POST), noise(self.PRE, self.CONN), noise(3, self.POST)
        spikes = noise(3, self.PRE) * (np.arange(self.PRE) < [[self.PRE], [2], [60]]) * (np.arange(self.PRE) % 4 < 3)
        exact = widen(old) + scatter(widen(spikes), widen(weight), indices, self.POST)
        weight[(spikes[0] == 0)[:, None] | (indices < 0)] = np.nan
        for problem in self.problems():
            got = self.run_op(problem, spikes=spikes, weight=weight, indices=indices, post=old)["post"]
            for row, wanted in zip(got, exact, strict=True):
                self.assert_close(row, wanted)

    @of_kernels
    def test_every_synapse_on_one_target(self):
        """No hit is lost, and so many equal ones keep the tolerance, as they would not in a sum of f32."""
        indices, old = np.full((self.PRE, self.CONN), self.POST - 1, "i4"), np.zeros((3, self.POST), "f4")
        weight, spikes = np.ones(indices.shape, "f4"), np.float32([[1], [0.6], [0]]).repeat(self.PRE, 1)
        for problem in self.problems():
            got = self.run_op(problem, spikes=spikes, weight=weight, indices=indices, post=old)["post"]
            np.testing.assert_array_equal(got[0], scatter(spikes[0], 1, indices, self.POST))
            self.assert_close(got[1], scatter(widen(spikes[1]), 1, indices, self.POST))

    @of_kernels
    def test_few_targets_or_many_synapses_for_each_are_summed_in_f64_too(self):
        for shape in "n_pre=300 n_conn=1000 n_post=777", "n_pre=2100 n_conn=2100":
            words = "emit", "event.scatter", *shape.split(), "config=strategy=rows", "--arch", "sm_90a"
            self.assertIn("using Sum = f64;", self.kiln(*words).stdout)

    @of_kernels
    def test_a_deterministic_config_gives_the_same_bits_in_any_order(self):
        """The weights cancel, and are so far apart that even f64 sums depend on their order."""
        indices, half = table(self.PRE, self.CONN // 2, 7), noise(self.PRE, self.CONN // 2)
        half *= np.float32(2.0 ** RANDOM.integers(0, 60, half.shape))
        tensors = {"indices": np.hstack([indices, indices[::-1]]), "weight": np.hstack([half, -half[::-1]])}
        tensors |= {"spikes": np.float32([[1], [0], [0]]).repeat(self.PRE, 1), "post": np.zeros((3, self.POST), "f4")}
        results = set()
        for seed in "123":
            self.kiln(*self.run_words(self.problems()[-1], tensors), KILN_SIM_SEED=seed)
            results.add(self.out.read_bytes())
        self.assertEqual(len(results), 1)
        chosen = self.report("emit", "event.scatter", "deterministic=true", "--arch", "sm_90a")["config"]
        self.assertIn("strategy=ordered", chosen)


class Derivatives(Table):
    @of_kernels
    def test_a_gather_through_a_layout_takes_only_its_own_targets(self):
        """There are two slices. One row is empty, one has a single target, and the others never reach a NaN."""
        indices, post, weight = table(70, 53, 70000), noise(70002), np.float32([0.6])
        indices[7], indices[8], post[-1] = -1, 70000, np.nan
        tensors = {"post": post, "weight": weight, "indices": indices, "layout": self.layout(indices, 70002)}
        got = self.run_op("event.gather config=strategy=staged,sorted=true,lanes=4,block=256", **tensors)["pre"]
        self.assert_close(got, np.where(indices >= 0, widen(post)[indices], 0).sum(1) * widen(weight))

    def test_gather_is_the_transpose(self):
        indices, x, y = table(90, 37, 70000), noise(90), noise(70000)
        for weight, strategy in (noise(90, 37), "staged"), (noise(1), "direct"):
            (config,) = strategies(strategy)
            back = self.run_op(f"event.gather {config}", post=y, weight=weight, indices=indices)["pre"]
            self.assert_close(back, (widen(weight) * picked(widen(y), indices)).sum(-1))
            sent = scatter(widen(x), widen(weight), indices, 70000)
            self.assertAlmostEqual(sent @ widen(y), widen(x) @ widen(back), delta=1e-3)

    @not_simulated
    def test_they_match_finite_differences(self):
        indices, grad_post, step = table(40, 10, 30), noise(3, 30, dtype="f8"), 1e-3
        spikes, d_spikes = noise(3, 40, dtype="f8") * (RANDOM.random((3, 40)) < 0.5), noise(3, 40, dtype="f8")
        weight, d_weight = noise(40, 10, dtype="f8"), noise(40, 10, dtype="f8")

        def run(spikes, weight):
            return self.scatter("n_post=30 binary=false", spikes=spikes, weight=weight, indices=indices)

        ahead, behind = (run(spikes + h * d_spikes, weight + h * d_weight) for h in (step, -step))
        slope = (ahead - behind) / (2 * step)
        np.testing.assert_allclose(run(d_spikes, weight) + run(spikes, d_weight), slope, atol=1e-9)

        grad_spikes = self.run_op("event.gather", post=grad_post, weight=weight, indices=indices)["pre"]
        got = self.run_op("event.weight_grad binary=false", spikes=spikes, grad_post=grad_post, indices=indices)
        predicted = (grad_spikes * d_spikes).sum() + (got["grad_weight"] * d_weight).sum()
        self.assertAlmostEqual(predicted, (slope * grad_post).sum(), places=8)

    @of_kernels
    def test_long_sums_keep_the_tolerance(self):
        count, term = 30000, np.float32([0.6])
        (config,) = strategies("direct,lanes=1")
        got = self.run_op(f"event.gather {config}", post=term, weight=term, indices=np.zeros((1, count), "i4"))
        self.assert_close(got["pre"], count * widen(term) ** 2)
        batch = {"spikes": np.ones((count, 1), bool), "grad_post": np.full((count, 1), term)}
        got = self.run_op("event.weight_grad", indices=np.zeros((1, 1), "i4"), **batch)
        self.assert_close(got["grad_weight"][0], count * widen(term))

    def test_the_weight_gradient_of_binary_spikes(self):
        indices, grad_post = table(*ODD), noise(35, 777, dtype="bf16")
        spikes = RANDOM.choice(np.uint8([0] * 8 + [1, 200]), (35, 1403))
        got = self.run_op("event.weight_grad", spikes=spikes, grad_post=grad_post, indices=indices)["grad_weight"]
        self.assert_close(got, ((spikes != 0)[..., None] * picked(widen(grad_post), indices)).sum(0), "bf16")


@not_simulated
class Refusals(Table):
    def setUp(self):
        super().setUp()
        self.tensors = {"spikes": np.ones(1403, bool), "weight": noise(1), "indices": table(*ODD)}

    def refused(self, message, problem="event.scatter n_post=777", **changes):
        tensors = {name: x for name, x in (self.tensors | changes).items() if x is not None}
        self.fails(2, message, *self.run_words(problem, tensors))

    def test_a_target_out_of_range(self):
        for bad in 777, -2:
            self.tensors["indices"][3, 5] = bad
            self.refused(f"indices[3,5] = {bad} is out of range: expected -1 or a target below n_post=777")
        self.refused("indices[3,5]", "event.gather", spikes=None, post=noise(777))
        self.refused("indices[3,5]", "event.weight_grad", weight=None, grad_post=noise(777))
        self.refused("indices[3,5]", "event.prepare n_post=777", spikes=None, weight=None)
        self.refused("= 65535 is out of range: expected a target", indices=np.full(ODD[:2], 65535, np.uint16))
        self.refused(f"= {2**32} is out of range", indices=np.full(ODD[:2], 2**32))

    def test_another_tables_layout(self):
        indices = self.tensors["indices"]
        self.refused("which event.prepare gives for a table of this shape", layout=self.layout(indices[:8], 777))
        self.refused("does not start a layout for n_pre=1403 n_conn=53 n_post=777", layout=self.layout(indices, 778))
        other = indices.copy()
        other[6, 0] = (other[6, 0] + 1) % 777
        self.refused("indices[6] is not the row that the layout has", layout=self.layout(other, 777))
        self.refused("indices[6] is not", "event.gather", spikes=None, post=noise(777), layout=self.layout(other, 777))

    def test_shapes(self):
        self.refused("no tensor shows n_post", "event.scatter")
        self.refused("indices has n_pre=1403 but spikes has n_pre=8", spikes=np.ones(8, bool))
        self.refused("weight has shape [9]; expected [1]", weight=noise(9))
        self.refused("post has shape [2,777]; expected [n_post]", "event.scatter accumulate=true", post=noise(2, 777))
        self.refused("spikes has shape [1403]; expected [B,n_pre]", "event.scatter n_post=777 B=1")
