"""kiln.clifford, against the formulas in plain PyTorch."""

import math
import runpy
from functools import partial

import pytest
import torch
from lorentz import bilinear, original
from multivectors import Algebra

from kiln import clifford
from tests.python.support import ROOT, Case, needs_gpu, noise, not_simulated, spying

pytestmark = pytest.mark.devices("cpu", "sim", "cuda")

PLANE = (2, 0, 0)
ALGEBRA = Algebra(*PLANE)


def linear(x, weight, bias, blades=1):
    y = x @ weight[[0, 1, 1, 2]]
    return torch.cat([y[:blades] + bias, y[blades:]])


class Functions(Case):
    def test_product(self):
        product = partial(clifford.product, signature=PLANE)
        blades_inside = noise(7, 4, 8).transpose(0, 1)
        self.assert_matches(product, ALGEBRA.product, blades_inside, noise(4, 7, 8), noise(8, 10))
        self.assert_matches(product, ALGEBRA.product, noise(4, 7, 8).detach(), noise(4, 7, 8), noise(8, 10).detach())

    def test_fc_product(self):
        function = partial(clifford.fc_product, signature=PLANE)
        self.assert_matches(function, ALGEBRA.product, noise(4, 7, 8), noise(4, 7, 8), noise(10, 8, 12))

    def test_linear(self):
        function = partial(clifford.linear, signature=PLANE, bias_blades="all")
        self.assert_matches(function, partial(linear, blades=4), noise(4, 7, 8), noise(3, 8, 12), noise(12))

    def test_layer(self):
        for weight in noise(8, 10), noise(10, 8, 12):
            inputs = noise(4, 7, 8), noise(3, 8, 8), noise(8), weight
            self.assert_matches(partial(clifford.layer, signature=PLANE), ALGEBRA.layer, *inputs)

    @not_simulated
    def test_the_plain_product_multiplies_complex_numbers(self):
        x, y = torch.randn(2, 2, 3, 5)
        z = clifford.product(x, y, signature=(0, 1), gate=False, normalize=False)
        self.assert_close(z, torch.view_as_real(torch.complex(*x) * torch.complex(*y)).movedim(-1, 0))

    def test_tf32_follows_pytorch(self):
        x, weight = torch.randn(4, 7, 8), torch.randn(3, 8, 12)
        self.addCleanup(torch.set_float32_matmul_precision, "highest")
        with torch.no_grad(), spying() as calls:
            for precision in "high", "highest":
                torch.set_float32_matmul_precision(precision)
                clifford.linear(x, weight, signature=PLANE)
        self.assertEqual(["tf32=true" in problem for problem, _ in calls], [True, False])


class BladesLast(Case):
    def test_factors_broadcast_in_place(self):
        def formula(x, y, weight):
            x, y = torch.broadcast_tensors(x, y)
            z = ALGEBRA.product(*(factor.flatten(0, -3).permute(2, 0, 1) for factor in (x, y)), weight)
            return z.permute(1, 2, 0).reshape(x.shape)

        product = partial(clifford.product, signature=PLANE, blades="last")
        x, y, weight = noise(2, 3, 1, 5, 4), noise(6, 2, 1, 4).transpose(0, 1)[:, None], noise(5, 10)
        self.assert_matches(product, formula, x, y, weight)
        with torch.profiler.profile() as profile:
            z = product(x, y, weight)
        self.assertNotIn("aten::copy_", {event.name for event in profile.events()})
        self.assert_close(product(x[0, 0, 0], y[0, 0, 0], weight), z[0, 0, 0])

    @not_simulated
    def test_compiled(self):
        linear = clifford.Linear(3, 5, signature=(1, 0, 0), maps="all", blades="last")

        def net(x):
            return clifford.product(linear(x)[:, None], linear(x), signature=(1, 0, 0), blades="last")

        compiled = torch.compile(net, dynamic=True, fullgraph=True, backend="aot_eager")
        for i, x in enumerate([noise(6, 3, 2), noise(7, 3, 2)]):
            with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
                self.assert_close(*(torch.autograd.grad(way(x).sin().sum(), x)[0] for way in (compiled, net)))

    def test_wrong_shapes(self):
        with self.refuses(r"x has shape \[3, 5, 8\] and y \[2, 5, 8\]; expected .* that broadcast"):
            clifford.product(noise(3, 5, 8), noise(2, 5, 8), blades="last")
        with self.refuses("for the 8 blades of Cl"):
            clifford.gate(noise(8, 7, 5), blades="last")
        with self.refuses("x has 5 features, but the layer takes 4"):
            clifford.Linear(4, 4, blades="last")(noise(5, 8))


@not_simulated
class Derivatives(Case):
    def assert_differentiable(self, function, *shapes):
        """All inputs are cut from one tensor, so that few kernels serve."""

        def call(flat):
            inputs = [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]
            return function(*inputs, signature=(1, 1, 0), blades="last")

        sizes = [math.prod(shape) for shape in shapes]
        flat, move = noise(sum(sizes), dtype=torch.float64), torch.randn(sum(sizes), dtype=torch.float64)
        for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
            self.assertTrue(check(call, (flat,), fast_mode=True, check_undefined_grad=False, atol=1e-7, rtol=1e-6))
        difference = (call(flat + 1e-6 * move) - call(flat - 1e-6 * move)) / 2e-6
        self.assert_close(torch.func.jvp(call, (flat,), (move,))[1], difference, 1e-7)

    def test_every_op_twice_and_forward(self):
        x = 2, 3, 4
        self.assert_differentiable(partial(clifford.gate, activation="sigmoid"), x)
        self.assert_differentiable(clifford.norm, x)
        self.assert_differentiable(clifford.product, x, x, (3, 10))
        self.assert_differentiable(clifford.fc_product, x, x, (10, 3, 2))
        self.assert_differentiable(partial(clifford.linear, maps="all"), x, (6, 3, 2), (2,))
        self.assert_differentiable(clifford.layer, x, (3, 3, 3), (3,), (3, 10))

    def test_hessians_past_saved_work_and_grades_that_are_zero(self):
        def energy(layer, x):
            return layer(x, *parameters).sin().sum()

        def hessians(energy, x):
            by_tape = torch.autograd.functional.hessian(energy, x)
            return torch.stack(
                [by_tape, torch.func.hessian(energy)(x), torch.func.jacrev(torch.func.jacfwd(energy))(x)]
            )

        x, parameters = torch.randn(4, 1, 2), [torch.randn(3, 2, 2), torch.zeros(2), torch.randn(10, 2, 3)]
        x[1:, :, 0] = 0
        ours = partial(energy, partial(clifford.layer, signature=PLANE))
        self.assert_close(hessians(ours, x), hessians(partial(energy, ALGEBRA.layer), x), 1e-4)
        thrice = torch.func.jacrev(torch.func.jacrev(torch.func.grad(ours)))
        self.assertRaisesRegex(NotImplementedError, "no third derivative", thrice, x)
        self.assertRaisesRegex(NotImplementedError, "forward-mode", torch.func.jacfwd(torch.func.jacfwd(ours)), x)


@not_simulated
class Networks(Case):
    def test_null_blades_keep_their_size_through_twelve_layers(self):
        null = torch.tensor(Algebra(3, 0, 1).metrics) == 0
        for out_features in None, 16:
            net = torch.nn.Sequential(*(clifford.Layer(16, out_features, signature=(3, 0, 1)) for _ in range(12)))
            with torch.no_grad():
                size = float(net(torch.randn(16, 32, 16))[null].square().mean().sqrt())
            self.assertTrue(0.3 < size < 3, size)

    def test_the_example_learns_forces(self):
        losses = runpy.run_path(str(ROOT / "examples/nbody.py"))["train"](steps=20, systems=2, features=4)
        self.assertLess(max(losses[-3:]), 0.5 * losses[0])

    def test_lgatrs_own_layers(self):
        with torch.device("cpu"):  # it cannot be imported under another default
            lgatr = pytest.importorskip("lgatr", "2")
        theirs = original("bilinear", 4, 1).double()
        x, scalars = noise(2, 3, 4, 16, dtype=torch.float64), torch.randn(2, 3, 1, dtype=torch.float64)
        gate = lgatr.layers.mlp.nonlinearities.ScalarGatedNonlinearity("gelu")

        def ours(x):
            return clifford.gate(
                bilinear(theirs, x, scalars, float(theirs.norm.epsilon)),
                signature=(1, 3),
                activation="gelu",
                blades="last",
            )

        for floor in 0.01, 100:
            theirs.norm.epsilon.fill_(floor)
            self.assert_matches(ours, lambda x: gate(theirs(x, scalars)[0])[0], x, tolerance=1e-12)


@not_simulated
class Modules(Case):
    def test_it_loads_flash_cliffords_state_and_saves_what_that_means(self):
        theirs = {"gp_weight": noise(8, 10), "linear_weight": noise(3, 8, 8), "linear_bias": noise(1, 1, 8)}
        theirs["weight_expansion"] = torch.tensor([0, 1, 1, 2])
        first, second = (torch.nn.Sequential(clifford.Layer(8, signature=PLANE)) for _ in range(2))
        first.load_state_dict({f"0.{name}": tensor for name, tensor in theirs.items()})
        second.load_state_dict(first.state_dict())
        x = noise(4, 7, 8)
        y = linear(x, theirs["linear_weight"], theirs["linear_bias"], blades=4)
        self.assert_close(second(x), ALGEBRA.product(x, y, theirs["gp_weight"]))

    def test_a_state_for_another_signature_does_not_load(self):
        euclidean, mixed = (clifford.Layer(8, signature=signature) for signature in (PLANE, (1, 1, 0)))
        with self.refuses(r"saved for the signature \(2, 0, 0\), but the layer has \(1, 1, 0\)"):
            mixed.load_state_dict(euclidean.state_dict())

    def test_a_state_that_names_no_signature_loads(self):
        first, second = clifford.Layer(8, signature=PLANE, bias_blades="all"), clifford.Layer(8, signature=PLANE)
        second.load_state_dict(first.state_dict() | {"_extra_state": torch.tensor(True)})
        x = noise(4, 7, 8)
        self.assert_close(second(x), first(x))

    def test_autocast(self):
        layer, x = clifford.Layer(8, signature=PLANE), noise(4, 7, 8)
        with torch.autocast(x.device.type, torch.float16):
            y = layer(x)
        self.assertEqual(y.dtype, torch.float16)
        self.assert_close(y, layer(x), 5e-3)

    def test_compiled(self):
        net = torch.nn.Sequential(clifford.Layer(8, signature=PLANE), clifford.Layer(8, 12, signature=PLANE))
        self.assert_compiles_once(net, lambda n: (noise(4, n, 8),), parameters=[*net.parameters()])

    def test_transforms(self):
        layer, x = clifford.Layer(8, signature=PLANE), noise(4, 7, 8)
        self.assert_close(torch.func.grad(lambda x: layer(x).sum())(x), torch.autograd.grad(layer(x).sum(), x)[0])
        self.assert_close(torch.vmap(layer)(x[None])[0], layer(x))
        self.assert_close(torch.vmap(lambda factor: layer(x) * factor)(torch.ones(1))[0], layer(x))

    def test_meta_tensors(self):
        layer = clifford.Layer(8, 12, signature=(3, 0, 1), device="meta")
        self.assertEqual(layer.weight.shape, (34, 8, 12))
        self.assertEqual(layer(torch.empty(16, 5, 8, device="meta")).shape, (16, 5, 12))

    @needs_gpu
    def test_in_a_graph(self):
        self.assert_replays(clifford.Layer(8, 12, signature=PLANE), noise(4, 7, 8))

    @needs_gpu
    def test_compiled_to_graphs(self):
        layer, x = clifford.Layer(8, 12, signature=PLANE), noise(4, 7, 8)
        compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
        for _ in range(4):
            self.assert_close(*(torch.autograd.grad(way(x).sin().sum(), x)[0] for way in (compiled, layer)))

    def test_wrong_input(self):
        with self.refuses("for the 20 paths of Cl"):
            clifford.product(noise(8, 7, 8), noise(8, 7, 8), noise(8, 10))
        with self.refuses("x has shape"):
            clifford.product(noise(8), noise(8))
        with self.refuses("x has 16 features, but the layer takes 8"):
            clifford.Layer(8)(noise(8, 7, 16))
        with self.refuses("p is"):
            clifford.Layer(8, signature=(6,))

    def test_wrong_types(self):
        x, per_grade = noise(8, 7, 8), noise(4, 8, 8)
        self.assert_needs_tensors(clifford.Layer(8), x=x)
        self.assert_needs_tensors(clifford.product, x=x, y=x)
        self.assert_needs_tensors(clifford.fc_product, x=x, y=x, weight=noise(20, 8, 8))
        self.assert_needs_tensors(clifford.linear, x=x, weight=per_grade)
        self.assert_needs_tensors(clifford.layer, x=x, linear_weight=per_grade)
