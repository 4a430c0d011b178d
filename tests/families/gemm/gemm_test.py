"""The op `gemm` against NumPy, and the hooks that it shares with the convolution."""

import numpy as np
import pytest

from tests.families.conv.voxels import RNG, random_map
from tests.families.fuse.graphs import OPERATIONS
from tests.support.harness import DEVICE, Case, narrow, widen

pytestmark = pytest.mark.devices("cpu", "sim", "cuda")

gelu, silu = OPERATIONS["gelu"], OPERATIONS["silu"]
TOLERANCES = {"bf16": 3e-3, "f2": 4e-4, "f4": 1e-6}


def normal(*shape, dtype="bf16"):
    return narrow(RNG.normal(size=shape), dtype)


def operands(m, n, k, dtype="bf16", batch=()):
    """a and b, and their product, whose elements are near 1."""
    a, b = normal(*batch, m, k, dtype=dtype), narrow(RNG.normal(size=(*batch, n, k)) / max(k, 1) ** 0.5, dtype)
    return {"a": a, "b": b}, widen(a) @ widen(b).swapaxes(-1, -2)


class Products(Case):
    def gemm(self, *settings, **tensors):
        return self.run_op(["gemm", *settings], **tensors)["output"]

    def test_dtypes_and_layouts(self):
        for dtype, shape, batch in ("bf16", (70, 136, 200), ()), ("f2", (33, 7, 45), (3,)), ("f4", (20, 36, 50), ()):
            with self.subTest(dtype):
                tensors, product = operands(*shape, dtype, batch)
                turned = np.ascontiguousarray(tensors["b"].swapaxes(-1, -2))
                self.assert_close(self.gemm(**tensors), product, TOLERANCES[dtype])
                self.assert_close(self.gemm("b_layout=kn", a=tensors["a"], b=turned), product, TOLERANCES[dtype])

    def test_empty_products(self):
        for shape in (5, 8, 0), (0, 8, 8), (5, 0, 8):
            got = self.gemm("epilogue=exp", **operands(*shape, "f4")[0])
            np.testing.assert_array_equal(got, np.ones(shape[:2], "f4"), strict=True)

    def test_bias_gelu_and_skip(self):
        tensors, product = operands(150, 72, 136)
        bias, skip = normal(72, dtype="f4"), normal(150, 72)
        fn = "epilogue=function(acc, bias, skip, gain) return gelu(acc + bias) * gain + skip end"
        wanted = gelu(product + bias) * 1.5 + widen(skip)
        self.assert_close(self.gemm(fn, "gain=1.5", bias=bias, skip=skip, **tensors), wanted, 3e-3)

    def test_a_prologue_leaves_zeros_past_the_last_term(self):
        tensors, _ = operands(40, 24, 72, "f2")
        scale = normal(72, dtype="f4")
        wanted = np.exp(widen(tensors["a"]) * scale / 4) @ widen(tensors["b"]).T
        self.assert_close(
            self.gemm("prologue=function(a, s) return exp(a * s / 4) end", s=scale, **tensors), wanted, 6e-4
        )

    def test_a_prologue_does_not_take_one_planes_padding_for_the_next(self):
        tensors, _ = operands(20, 32, 64, "f2", (2,))
        tensors["a"], table = RNG.integers(1, 5, tensors["a"].shape).astype("f2"), normal(4, dtype="f2")
        wanted = widen(table)[tensors["a"].astype(int) - 1] @ widen(tensors["b"]).swapaxes(-1, -2)
        pins = ["config=rewrite=tile"] * (DEVICE != "cpu")
        fn = "prologue=function(a, t) return take(t, cast(a, 'i32') - 1) end"
        self.assert_close(self.gemm(fn, *pins, t=table, **tensors), wanted, 6e-4)

    def test_epilogues_that_move_the_sums_or_need_several(self):
        tensors, product = operands(37, 48, 40, "f4")
        moving = "epilogue=function(acc) return einshape(acc, 'm(hd)->hmd', {h = 3}), cast(acc, 'f16') end"
        got = self.run_op(["gemm", moving], **tensors)
        self.assert_close(got["output0"], product.reshape(37, 3, 16).swapaxes(0, 1), 1e-6)
        np.testing.assert_array_equal(
            got["output1"], got["output0"].swapaxes(0, 1).reshape(37, 48).astype("f2"), strict=True
        )
        gated = "epilogue=function(acc) local x, y = split(acc, 1, {24, 24}) return silu(x) * y end"
        self.assert_close(self.gemm(gated, **tensors), silu(product[:, :24]) * product[:, 24:], 1e-6)

    def test_epilogues_that_drop_sums_and_yet_keep_their_number(self):
        tensors, product = operands(5, 8, 16, "f4")
        first = "squeeze(slice(acc, {0, 0}, {false, 1}), {1})"
        for text, wanted in (
            (f"concatenate({{unsqueeze({first}, 1), full(0.0, {{5, 7}})}}, 1)", product * (np.arange(8) < 1)),
            (f"broadcast({first}, {{5, 8}}, {{0}})", np.tile(product[:, :1], 8)),
            ("concatenate({slice(acc, {0, 0}, {false, 4}), full(0.0, {5, 4})}, 1)", product * (np.arange(8) < 4)),
        ):
            with self.subTest(text):
                self.assert_close(self.gemm(f"epilogue=function(acc) return {text} end", **tensors), wanted, 1e-6)

    def test_pairs_of_columns_however_they_are_reached(self):
        tensors, product = operands(9, 2, 8, "f4")
        difference = "epilogue=function(acc) local x, y = split(acc, 1, {1, 1}) return x - y end"
        self.assert_close(self.gemm(difference, **tensors), product[:, :1] - product[:, 1:], 1e-6)
        tensors, product = operands(9, 48, 8, "f4")
        wrapped = "epilogue=function(acc) return slice(tile(acc, {1, 2}), {0, 48}, {false, 72}) end"
        self.assert_close(self.gemm(wrapped, **tensors), product[:, :24], 1e-6)

    def test_a_prologue_that_reduces(self):
        tensors, _ = operands(7, 16, 32, "f4")
        wanted = (tensors["a"] - widen(tensors["a"]).mean(1, keepdims=True)) @ widen(tensors["b"]).T
        self.assert_close(self.gemm("prologue=function(a) return a - mean(a, -1, true) end", **tensors), wanted, 1e-6)

    def test_a_second_pass_after_several_leading_dimensions(self):
        tensors, product = operands(5, 8, 16, "f4", (2, 3))
        got = self.gemm("epilogue=function(acc) return acc - mean(acc, -1, true) end", **tensors)
        self.assert_close(got, product - product.mean(-1, keepdims=True), 1e-6)

    def test_a_missing_tensor(self):
        words = self.run_words(["gemm", "epilogue=function(acc, skip) return acc + skip end"], operands(4, 8, 8)[0])
        self.fails(2, "epilogue has a parameter skip, but the call has no tensor or scalar of that name", *words)

    def test_a_convolution_with_a_norm_and_a_skip(self):
        tensors, _ = operands(90, 24 * 8, 32, "f2")
        weight, neighbor = tensors["b"].reshape(24, 8, 32), random_map(90, 75, 8)
        bias, scale, skip = normal(24, dtype="f2"), normal(24, dtype="f4"), normal(75, 24, dtype="f2")
        sums = np.einsum("mvi,ovi->mo", np.pad(widen(tensors["a"]), ((0, 1), (0, 0)))[neighbor], widen(weight))
        layer = {"input": tensors["a"], "weight": weight, "neighbor": neighbor, "bias": bias}
        layer |= self.run_op("conv.schedule", neighbor=neighbor)
        fn = "epilogue=function(acc, scale, skip) return relu(acc * scale) + skip end"
        got = self.run_op(["conv.forward", fn], scale=scale, skip=skip, **layer)["output"]
        self.assert_close(got, np.maximum((sums + bias) * scale, 0) + skip, 4e-4)
        got = self.run_op(["conv.forward", "epilogue=function(acc, bias) return acc * bias end"], **layer)["output"]
        self.assert_close(got, sums * bias, 4e-4)
