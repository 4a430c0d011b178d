"""The gradients of expressions, against PyTorch's in float64. $KILN_SEEDS, such as 100:900, runs other graphs."""

import os

import numpy as np
import pytest
import torch
from torch.nn import functional

from kiln import conv, fuse
from tests.families.fuse import graphs
from tests.families.fuse.random_graphs import Builder
from tests.python.support import DEVICE, Case, noise, not_simulated

pytestmark = pytest.mark.devices("cpu", "sim", "cuda")

SEEDS = range(*map(int, os.environ.get("KILN_SEEDS", "0:6" if DEVICE == "sim" else "6:18").split(":")))


def update(base, new, *starts):
    result = base.clone()
    result[graphs.window(base, starts, new.shape)] = new
    return result


def broadcast(x, shape, dims):
    return x.reshape([x.shape[dims.index(axis)] if axis in dims else 1 for axis in range(len(shape))]).expand(shape)


IN_PYTORCH = graphs.OPERATIONS | {
    **{name: getattr(torch, name) for name in ("neg", "abs", "relu", "tanh", "sigmoid", "erf", "add", "sub", "mul")},
    **{"gelu": functional.gelu, "silu": functional.silu, "max": torch.maximum, "min": torch.minimum},
    **{"div": torch.div, "copy": torch.clone, "dynamic_update_slice": update, "broadcast": broadcast},
    "select": lambda on, a, b: torch.where(on.bool(), a, b),
    "squeeze": lambda x, axes: x.squeeze(axes),
    "transpose": lambda x, perm: x.permute(perm),
    "concatenate": lambda *pieces, axis: torch.cat(pieces, axis),
    "stack": lambda *pieces, axis: torch.stack(pieces, axis),
    "split": lambda x, axis, sizes: x.split(sizes, axis),
    "tile": lambda x, reps: x.tile(reps),
    "reduce_max": lambda x, axes: x.amax(axes),
    "dot_general": lambda a, b, contract: torch.tensordot(a, b, contract),
}


def evaluate(body, known):
    """What depends on no real input stays with NumPy."""
    for node in body["graph"]:
        args = [known[arg] if isinstance(arg, str) else np.array(arg) for arg in node["args"]]
        if not any(isinstance(arg, torch.Tensor) for arg in args):
            graphs.apply(node, known)
            continue
        results = IN_PYTORCH[node["op"]](
            *[torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args], **node["attrs"]
        )
        known.update(zip(node["out"], results if isinstance(results, tuple) else [results], strict=True))
    return known[body["outputs"][0]]


def expression(body, *names, **constants):
    fn = f"function({', '.join([*names, *constants])}) {body if 'return' in body else f'return {body}'} end"
    return lambda *tensors: fuse.apply(fn, **dict(zip(names, tensors, strict=True)), **constants)


class RandomGraphs(Case):
    def test_gradients_equal_pytorchs(self):
        for seed in SEEDS:
            with self.subTest(seed=seed):
                self.compare(Builder(seed + 0.125))

    def compare(self, builder):
        case = builder.case("pull")
        reals = [x["name"] for x in case["inputs"] if "type" not in x]
        others = {name: builder.known[name] for name in (*(x["name"] for x in case["inputs"]), *case["scalars"])}
        body = {"params": list(others), "graph": case["graph"], "outputs": case["outputs"]}
        fixed = {name: torch.tensor(x) if x.ndim else x.item() for name, x in others.items()}
        leaves = [noise(*others[name].shape, dtype=torch.float64) for name in reals]
        given = dict(zip(reals, leaves, strict=True))
        got = fuse.apply(graphs.function(body), **{graphs.local(name): x for name, x in (fixed | given).items()})
        wanted = evaluate(body, others | given)
        grad = torch.randn_like(wanted)
        found = [[y, *torch.autograd.grad(y, leaves, grad, materialize_grads=True)] for y in (got, wanted)]
        torch.testing.assert_close(*found, rtol=1e-10, atol=1e-10)


class Functions(Case):
    def test_of_reals(self):
        unary = "exp expm1 log log1p sqrt rsqrt sin cos floor round sign"
        formulas = {f"{name}(x)": lambda x, _, name=name: getattr(x, name)() for name in unary.split()}
        formulas |= {
            "softplus(x * 9 - 9)": lambda x, _: functional.softplus(x * 9 - 9, threshold=99),
            "gelu_tanh(x - y)": lambda x, y: functional.gelu(x - y, approximate="tanh"),
            "x / y + x ^ y + x % y": lambda x, y: x / y + x**y + x % y,
            "clamp(y, x, 1.5)": lambda x, y: x.clamp(y, torch.tensor(1.5, dtype=x.dtype)),
            "where(gt(x, y), x, stop_gradient(x) * y)": lambda x, y: torch.where(x > y, x, x.detach() * y),
        }
        x, y = (torch.rand(shape, dtype=torch.float64).add(0.25).mul(1.5).requires_grad_() for shape in ((5, 7), 7))
        self.assert_matches(
            expression(f"stack{{{', '.join(formulas)}}}", "x", "y"),
            lambda x, y: torch.stack([formula(x, y) for formula in formulas.values()]),
            *(x, y),
            tolerance=1e-13,
        )

    def test_ties_and_kinks(self):
        def formula(x):
            return x.relu() + x.abs() + x.clamp(0, 1) + x.maximum(x.flip(0)) + x.amin(1, True) + x**0.0

        turned = "concatenate({slice(x, {1, 0}, {2, false}), slice(x, {0, 0}, {1, false})})"
        lua = f"relu(x) + abs(x) + clamp(0, x, 1) + max(x, {turned}) + reduce_min(x, 1, true) + x ^ 0.0"
        self.assert_matches(expression(lua, "x"), formula, torch.tensor([[0.0, 1, 0], [0, 2, 3]], requires_grad=True))

    def test_clamp_in_pytorchs_order(self):
        x = torch.tensor([-1.0, 0, 0.5, 1, 2], requires_grad=True)
        self.assert_matches(expression("x:clamp(0, 1)", "x"), lambda x: x.clamp(0, 1), x)

    def test_norms_of_any_leading_dimensions(self):
        def formula(x, skip, w, bias):
            return functional.rms_norm(x + skip, w.shape, w, 1e-3), functional.layer_norm(x, w.shape, w, bias, 1e-3)

        lua = "rms_norm(x + skip, w, eps), layer_norm(x, w, bias, eps)"
        function = expression(lua, "x", "skip", "w", "bias", eps=1e-3)
        for shape in (3, 50, 48), (2, 0, 48):
            self.assert_matches(function, formula, noise(*shape), noise(*shape), noise(48), noise(48))

    def test_cross_entropy(self):
        target = torch.randint(333, (9,))
        lua = "mean(logsumexp(x, -1, true) - take_along_axis(x, unsqueeze(target, 1), 1))"
        x = noise(9, 333)
        self.assert_matches(expression(lua, "x", target=target), lambda x: functional.cross_entropy(x, target), x)
        with self.refuses("target.* has an index that is out of range"):
            expression(lua, "x", target=target - target.max() + 333)(x)

    def test_scans_pads_and_indices(self):
        def formula(x):
            return x.softmax(0).cumsum(1), functional.pad(x, (1, 2), value=3), x[:, index]

        index = torch.tensor([[3, 0], [3, 39]])
        lua = "cumsum(softmax(x, 0)), pad(x, {0, 1}, {0, 2}, 3), take(x, index, 1)"
        self.assert_matches(expression(lua, "x", index=index), formula, noise(6, 40))

    def test_many_indices(self):
        def formula(table, x):
            return table[ids], x.expand(2, -1, -1).gather(1, index)

        ids, index = torch.randint(600, (3, 900)), torch.randint(40, (2, 50, 3))
        function = expression("take(table, ids), take_along_axis(x, index, 1)", "table", "x", ids=ids, index=index)
        self.assert_matches(function, formula, noise(600, 5), noise(1, 40, 3))

    def test_products_of_halves(self):
        x, w = noise(2, 21, 32, dtype=torch.bfloat16), noise(24, 32, dtype=torch.bfloat16)
        function = expression("dot_general(x, w, {{2}, {1}}) / 4", "x", "w")
        self.assert_matches(function, lambda x, w: x @ w.T / 4, x, w, tolerance=4e-3)


@not_simulated
class Rules(Case):
    def test_a_custom_operation_may_bring_its_own(self):
        straight = (
            "return custom { body = %s, follows = {{0}}, gradient = function(grad, operands) return { %s } end }(x)"
        )
        x, y = noise(7), noise(7)
        function = expression(straight % ("round", "grad * cos(operands[1])"), "x")
        self.assert_matches(function, lambda x: x.sin() + (x.round() - x.sin()).detach(), x)
        with self.refuses(r"fn:1: custom: its gradient for operand 1 has shape \[\]; expected \[7\]"):
            expression(straight % ("round", "1"), "x")(x).sum().backward()
        with self.refuses("its body uses y, which its gradient cannot reach"):
            expression(straight % ("function(x) return x * y end", "grad"), "x", "y")(x, y).sum().backward()

    def test_where_there_is_none(self):
        function, x, y = expression("local z = x * 2\nreturn z + x // y + z", "x", "y"), noise(7), noise(7)
        with self.refuses("fn:2: floor_div: it has no gradient"):
            function(x, y).sum().backward()
        self.assertRaisesRegex(NotImplementedError, "forward-mode", torch.func.jvp, function, (x, y), (x, y))

    def test_only_what_the_gradient_reads_is_saved(self):
        a, b, x, skip = noise(7, 16), noise(8, 16), noise(7, 8), noise(7, 8)
        y = expression("exp(x) + skip", "x", "skip")(x, skip)
        self.assertEqual(len(y.grad_fn.saved_tensors), 1)
        y = fuse.gemm(a, b, epilogue="function(acc, skip) return acc + skip end", skip=skip)
        self.assertEqual(len(y.grad_fn.saved_tensors), 2)

    def test_sums_are_saved_in_bf16_only_where_that_is_harmless(self):
        for dtype, activation, saved in (
            (torch.bfloat16, "gelu_tanh", torch.bfloat16),
            (torch.bfloat16, "relu", torch.float32),
            (torch.float16, "gelu_tanh", torch.float32),
        ):
            a, b, bias = (noise(*shape, dtype=dtype) for shape in ((7, 16), (8, 16), (8,)))
            y = fuse.gemm(a, b, epilogue=f"function(acc, bias) return {activation}(acc + bias) end", bias=bias)
            self.assertEqual([x.dtype for x in y.grad_fn.saved_tensors if x.shape == y.shape], [saved])
        a, b = noise(7, 16, dtype=torch.bfloat16), noise(8, 16, dtype=torch.bfloat16)
        y = fuse.gemm(a, b, epilogue="function(acc) local gate, up = split(acc, -1, {4, 4}) return silu(gate) * up end")
        self.assertEqual([x.dtype for x in y.grad_fn.saved_tensors if x.shape == (7, 8)], [torch.bfloat16])

    def test_an_embedding_serves_any_number_of_tokens(self):
        def make_inputs(n):
            return noise(50, 16), torch.randint(50, (n // 7, n + 20)), noise(n + 20, 16)

        for body in "take(table, ids) + places", "reduce_sum(take(table, ids) * places, 1)":
            with self.subTest(body):
                self.assert_compiles_once(expression(body, "table", "ids", "places"), make_inputs)

    def test_compiled_and_transformed(self):
        def block(x, w, b, bias):
            x = expression("rms_norm(x, w, 1e-3)", "x", "w")(x, w)
            return fuse.gemm(x, b, epilogue="function(acc, bias) return gelu(acc + bias) end", bias=bias)

        def make_inputs(n):
            return noise(n // 7, n, 16), noise(16), noise(8, 16), noise(8)

        self.assert_compiles_once(block, make_inputs)
        inputs = make_inputs(21)
        wanted = torch.autograd.grad(block(*inputs).sum(), inputs)
        torch.testing.assert_close(torch.func.grad(lambda *x: block(*x).sum(), (0, 1, 2, 3))(*inputs), wanted)


class Hosts(Case):
    def test_plain_products(self):
        self.assert_matches(fuse.gemm, lambda a, b: a @ b.mT, noise(2, 3, 9, 16), noise(2, 3, 8, 16))
        for rows in 9, 0:
            a, b = noise(3, rows, 20), noise(20, 7)
            self.assert_matches(lambda a, b: fuse.gemm(a, b, b_layout="kn"), torch.matmul, a, b)

    def test_swiglu(self):
        def formula(a, b, bias):
            gate, up = (a @ b.T + bias).chunk(2, -1)
            return functional.silu(gate) * up

        lua = "function(acc, bias) local gate, up = split(acc + bias, -1, {40, 40}) return silu(gate) * up end"
        inputs = [noise(*shape, dtype=torch.bfloat16) for shape in ((2, 35, 32), (80, 32), (80,))]
        self.assert_matches(
            lambda a, b, bias: fuse.gemm(a, b, epilogue=lua, bias=bias), formula, *inputs, tolerance=4e-3
        )

    @not_simulated
    def test_a_prologue_and_an_epilogue_that_share_a_tensor(self):
        def function(a, b, scale):
            before, after = (
                "function(x, scale) return tanh(x * scale * k) end",
                "function(y) return y * scale, exp(y / 9) end",
            )
            return fuse.gemm(a, b, prologue=before, epilogue=after, scale=scale, k=0.5)

        def formula(a, b, scale):
            y = (a * scale * 0.5).tanh() @ b.T
            return y * scale, (y / 9).exp()

        self.assert_matches(function, formula, noise(9, 16), noise(16, 16), noise(16))

    @not_simulated
    def test_a_convolutions_epilogue(self):
        lua = "function(acc, scale) return silu(acc * scale) end"
        voxels = conv.Voxels((torch.arange(60).int().view(20, 3) // 5)[[*range(20), 3]])  # one of them twice
        for map in voxels.submanifold_map(), voxels.strided_map():
            inputs = noise(21, 4), noise(8, map.neighbor.shape[1], 4), noise(8), noise(8)
            got = fuse.convolve(*inputs[:2], map, inputs[2], epilogue=lua, scale=inputs[3])
            wanted = functional.silu(conv.convolve(*inputs[:2], map, inputs[2]) * inputs[3])
            found = [torch.autograd.grad(y.sin().sum(), inputs) for y in (got, wanted)]
            for own, other in zip(*found, strict=True):
                self.assert_close(own, other)
