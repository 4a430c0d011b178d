"""The op `fuse` against NumPy."""

import shlex
import unittest

import numpy as np
import pytest

from tests.families.fuse.graphs import OPERATIONS, noise
from tests.support.harness import BF16, DEVICE, SAMPLE, Case, narrow, snippets, widen

pytestmark = pytest.mark.devices("cpu", "sim", "cuda")

RNG = np.random.default_rng(8)
gelu, silu = OPERATIONS["gelu"], OPERATIONS["silu"]


def normal(*shape, dtype="f4"):
    return narrow(RNG.normal(size=shape), dtype)


class Fused(Case):
    def fuse(self, fn, *settings, **tensors):
        results = self.run_op(["fuse", f"fn={fn}", *settings], **tensors)
        return results["output"] if list(results) == ["output"] else results


class Values(Fused):
    def test_functions_of_reals(self):
        x = np.concatenate([np.linspace(-9, 9, 1001), [-np.inf, np.inf, np.nan, 0, 1e-30, -100, 100]]).astype("f4")
        names = ["abs", "cos", "erf", "exp", "gelu", "log", "relu", "rsqrt", "sigmoid", "silu", "sin", "sqrt", "tanh"]
        got = self.fuse(f"function(x) return stack{{{', '.join(f'{name}(x)' for name in names)}}} end", x=x)
        for name, row in zip(names, got, strict=True):
            with self.subTest(name), np.errstate(all="ignore"):
                np.testing.assert_allclose(row, OPERATIONS[name](widen(x)).astype("f4"), rtol=2e-6, atol=1e-6)

    def test_integers_are_exact(self):
        a, b = RNG.integers(-(2**62), 2**62, (7, 9)), RNG.integers(-5, 5, 9, dtype="i4") | 1
        got = self.fuse("function(a, b) return a // b, a % b, a * 7 - b, lt(a, b), cast(a / 2, 'i32') end", a=a, b=b)
        wanted = a // b, a % b, a * 7 - b, a < b, np.where(a < 0, -(2**31), 2**31 - 1).astype("i4")
        for n, array in enumerate(wanted):
            self.assertEqual(got[f"output{n}"].dtype, array.dtype)
            np.testing.assert_array_equal(got[f"output{n}"], array)

    def assert_same(self, results, *wanted):
        for n, array in enumerate(wanted):
            np.testing.assert_array_equal(results[f"output{n}"], array, f"output{n}", strict=True)

    def test_multiple_of_rounds_only_integers(self):
        n, x = np.array([-5, 0, 7, 8]), np.array([-4, 2.5], "f4")
        self.assert_same(
            self.fuse("function(n, x) return multiple_of(n, 4), multiple_of(x, 4) end", n=n, x=x), n & -4, x
        )

    def test_a_scalar_is_of_the_kind_that_it_is_written_as(self):
        ids, x = np.array([7, 2**24 + 1, 123456789]), np.array([0.1, -1, 3], "f2")
        fn = """function(ids, x, n, low, on, beta)
            return ids % n, select(eq(x, 0.1), x, low), gt(x, 0) & on, cast(x, "f32") * (1 - beta)
        end"""
        got = self.fuse(fn, "n=1000", "low=-inf", "on=true", "beta=0.9999999", ids=ids, x=x)
        self.assert_same(got, ids % 1000, np.where(x == 0.1, x, -np.inf), x > 0, x.astype("f4") * (1 - 0.9999999))

    def test_narrow_integers_wrap_at_each_step(self):
        x, table, at = np.array([3, 200, 255], "u1"), normal(100), np.array(2**30 + 3, "i4")
        fn = "function(x, table, at) return (x + 100) // 2, x ^ 5, ~x, dynamic_slice(table, {at * 4 % 97}, {2}) end"
        self.assert_same(self.fuse(fn, x=x, table=table, at=at), (x + 100) // 2, x**5, ~x, table[12:14])

    def test_u64_is_unsigned(self):
        x = np.array([2**63 + 5, 7, 2**64 - 1], "u8")
        fn = "function(x) return x % 1000, x // 3, gt(x, 8), max(x, 9), x / 2, reduce_max(x), abs(x), x ^ 3 end"
        self.assert_same(
            self.fuse(fn, x=x), x % 1000, x // 3, x > 8, np.maximum(x, 9), x.astype("f4") / 2, x.max(), x, x**3
        )

    def test_lua_branches_on_its_own_values(self):
        fn = """function(x) -- if x then
            local function scaled(y, by) if by ~= nil and y ~= "y" then return y * by end return y end
            local n <const>, words = 0, { ["a == b"] = [=[ ]] and ]=], 'it\\'s not' } --[[ or
            ]] local count = n
            while not (count >= 3) and words[1] do count = count + 1 end
            repeat count = count * 2 until count == 12 or count > 2e+1
            assert(x.shape == { 2, 3 } and x.shape ~= transpose(x).shape and x.dtype == "f32" and not not -1 ^ 2)
            local y = count ~= 12 and x or (x.shape[1] == 2 and relu(x)) or neg(x)
            return scaled(y, count), scaled(x), select(words[2] == nil, x, 0)
        end"""
        x = normal(2, 3)
        self.assert_same(self.fuse(fn, x=x), np.maximum(x, 0) * 12, x, x)

    def test_softmax_over_any_axis(self):
        x = RNG.integers(0, 9, (5, 6), "u1")
        got, e = self.fuse("function(x) return softmax(x, 0), softmax(x, {0, 1}) end", x=x), np.exp(x.astype("f8"))
        self.assert_close(got["output0"], e / e.sum(0), 1e-6)
        self.assert_close(got["output1"], e / e.sum(), 1e-6)

    def test_remainders_of_reals_are_exact(self):
        a = np.array([1e7, -1e-10, 5, -5, 1, 123456.79, 7.5, -6, 1], "f4")
        b = np.array([0.7, 1, np.inf, np.inf, 0.1, 2 * np.pi, -2, 3, 0], "f4")
        got = self.fuse("function(a, b) return stack{a // b, a % b} end", a=a, b=b)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(got, np.array(np.divmod(a.astype("f8"), b), "f4"))

    def test_doubles_stay_doubles(self):
        x = normal(5, 300, dtype="f8")
        self.assert_close(self.fuse("function(x) return mean(gelu(x) * 0.1, 1) end", x=x), gelu(x).mean(1) * 0.1, 1e-14)

    def test_rms_norm(self):
        x, weight = normal(11, 1000, dtype="bf16"), normal(1000, dtype="bf16")
        got = self.fuse("function(x, w, eps) return rms_norm(x, w, eps) end", "eps=0.25", x=x, w=weight)
        self.assertEqual(got.dtype, BF16)
        self.assert_close(got, widen(x) / np.sqrt((widen(x) ** 2).mean(1, keepdims=True) + 0.25) * widen(weight), 3e-3)

    def test_softmax_of_rows_too_long_for_registers(self):
        x = normal(2, 70001) * 30
        e = np.exp(widen(x) - x.max(1, keepdims=True))
        self.assert_close(self.fuse("softmax", x=x), e / e.sum(1, keepdims=True), 1e-5)

    def test_a_transpose_with_ragged_edges(self):
        x, y = normal(2, 70, 131, dtype="f2"), normal(131, 70)
        got = self.fuse("function(x, y) return x:transpose() + y end", x=x, y=y)
        np.testing.assert_array_equal(got, x.transpose(0, 2, 1) + y)

    def test_a_start_from_an_array_and_a_captured_tensor(self):
        x, at = normal(40, 8), np.arange(29, dtype="i4") % 2
        got = self.fuse("function(at) return dynamic_slice(x, {reduce_sum(at) * 2, 0}, {5, 8}) end", x=x, at=at)
        np.testing.assert_array_equal(got, x[28:33])

    def test_swaps_happen_once(self):
        cache, new = normal(6, 40), normal(40)
        fn = """function(cache, new, row)
            local at, size = {row, 0}, {false, 40}
            return tile(swap(cache, new + get(cache, at, size), at, size), {9})
        end"""
        got, after = self.fuse(fn, "row=4", cache=cache, new=new), cache.copy()
        after[4] += new
        np.testing.assert_array_equal(got["output"], np.tile(cache[4], 9))
        np.testing.assert_array_equal(got["cache"], after)

    def test_sums_over_many_blocks(self):
        x, n = normal(3, 4000, 6), RNG.integers(-9, 9, 70001)
        fn = "function(x, n) return reduce_sum(x), mean(x, {0, 1}), logsumexp(x, 1), reduce_sum(n), reduce_min(n) end"
        got, exact = self.fuse(fn, x=x + 1, n=n), widen(x + 1)
        for i, wanted in enumerate([exact.sum(), exact.mean((0, 1)), np.log(np.exp(exact).sum(1))]):
            self.assert_close(got[f"output{i}"], wanted, 2e-6)
        self.assertEqual((got["output3"], got["output4"]), (n.sum(), n.min()))

    def test_argmax_and_logsumexp_at_the_extremes(self):
        x = np.array([[1, 7, 7], [-np.inf] * 3, [np.inf, 0, np.inf], [2, np.nan, np.nan], [1e30, 1e30, -np.inf]], "f4")
        got = self.fuse("function(x) return argmax(x), logsumexp(x, 1), cumsum(gt(x, 1)) end", x=x)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got.pop("output1"), np.logaddexp.reduce(x, 1), 1e-6)
        self.assert_same({"output0": got["output0"], "output1": got["output2"]}, x.argmax(1), (x > 1).cumsum(1))

    def test_empty_arrays(self):
        fn = "function(x, y) return reduce_sum(x, 1), x * 2, concatenate({x, y}, 1) end"
        y = normal(3, 2)
        got = self.fuse(fn, x=normal(3, 0), y=y)
        self.assertEqual((got["output0"].tolist(), got["output1"].shape), ([0, 0, 0], (3, 0)))
        np.testing.assert_array_equal(got["output2"], y)
        self.assertEqual(self.fuse("softmax", x=normal(0, 7)).shape, (0, 7))

    def test_an_expression_by_name(self):
        self.write("ops/my/layers.lua", snippets("docs/fuse.md", "lua")[0])
        x = normal(5, 16)
        self.assert_close(self.fuse("my.layers.swiglu", "--ops", "ops", x=x), silu(x[:, :8]) * x[:, 8:], 1e-6)

    def test_custom_operations(self):
        x = normal(9, 128)
        got = self.fuse(f"function(x) {snippets('docs/fuse.md', 'lua')[1]} return wide(row_norm(x)) end", x=x)
        self.assert_close(got, -x / np.abs(x).max(1, keepdims=True), 1e-6)

    def test_values_that_many_paths_need_go_through_the_workspace(self):
        x = wanted = normal(200)
        step = "local n = x.shape[1] x = tanh(slice(x, {0}, {n - 2^i}) - slice(x, {2^i}, {n}))"
        for i in range(7):
            wanted = np.tanh(widen(wanted[: -(2**i)]) - wanted[2**i :])
        self.assert_close(self.fuse(f"function(x) for i = 0, 6 do {step} end return x end", x=x), wanted, 1e-5)


@unittest.skipIf(DEVICE == "cpu", "it has no configs")
class Tilings(Fused):
    def check(self, fn, inputs, *settings, op="fuse"):
        report = self.report(
            "check", op, f"fn={fn}", f"inputs={inputs}", *settings, "--sample", SAMPLE, "--device", DEVICE
        )
        self.assertEqual((report["failures"], report["checked"]), ([], SAMPLE))

    def test_noise_has_the_same_bits_under_every_tiling(self):
        fn, x = "function(x, key) return x + transpose(noise(key, {72, 50})) end", np.zeros((50, 72), "f4")
        for config in "threads=128,width=1,pieces=1", "threads=512,width=8,pieces=4":
            np.testing.assert_array_equal(self.fuse(fn, "key=5", f"config={config}", x=x), noise(5, (72, 50)).T)
        self.assertLess((self.fuse(fn, "key=6", f"config={config}", x=x) == noise(5, (72, 50)).T).mean(), 0.01)

    def test_the_manuals_commands(self):
        for line in "".join(snippets("docs/fuse.md", "sh")).splitlines():
            self.kiln(*shlex.split(line)[1:])

    def test_strided_and_misaligned_inputs(self):
        self.check("function(x, y) return gelu(x * y) - y end", "x:f16[B,88]:strided,y:f16[88]", "B=37", "align=4")

    def test_transposes(self):
        self.check("function(x, y) return transpose(x) + y end", "x:bf16[136,75],y:bf16[75,136]")

    def test_sums_down_columns(self):
        self.check("function(x) return mean(x * x, 0) end", "x:f32[333,70]")

    def test_dynamic_rows(self):
        self.check("function(x, y) return softmax(x + y) end", "x:f16[B,B2,B3],y:f16[B2,B3]", "B=3", "B2=5", "B3=102")

    def test_the_tuners_small_sample_keeps_the_rows_of_results_aligned(self):
        """B2 is the length of no input's rows."""
        problem = "fn=function(x) return logsumexp(x, -1), x * 2 end", "inputs=x:f32[B,B2,B3]", "B=2", "B2=8", "B3=36"
        self.kiln("tune", "fuse", *problem, "--effort", "quick", "--device", DEVICE)

    def test_a_weights_gradient_beside_its_inputs(self):
        fn, inputs = "function(x, w) return rms_norm(x, w, 1e-6) end", "x:bf16[B,B2,136],w:bf16[136]"
        self.check(fn, inputs, "B=3", "B2=70", op="fuse.backward")

    @unittest.skipUnless(DEVICE == "cuda", "it takes a real card's memory and speed")
    def test_more_than_two_billion_elements(self):
        self.check("function(x) return x * 2 end", "x:f16[B,4096]", "B=530000")
        self.check("function(x) return transpose(x) end", "x:f16[47000,47000]")
