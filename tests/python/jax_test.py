"""kiln.jax: its functions against formulas in JAX, under jit, grad, vmap and scan."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import kiln
from kiln.jax import clifford, conv, event, fuse, gdn2

pytestmark = pytest.mark.devices("cpu", "cuda")

jax.config.update("jax_num_cpu_devices", 2)

PRE, POST = 30, 20
FOLDER = tempfile.TemporaryDirectory()
random = np.random.default_rng(0)


def noise(*shape):
    return jnp.asarray(random.standard_normal(shape), jnp.float32)


def python(*words, **env):
    done = subprocess.run([sys.executable, *words], env=os.environ | env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@jax.jit
def delta_rule(q, k, v, g, b, w, state):
    def token(state, row):
        q, k, v, g, b, w = row
        state = state * jnp.exp(g)[..., None]
        state += k[..., None] * (w * v - jnp.einsum("bhk,bhkv->bhv", b * k, state))[..., None, :]
        return state, 0.5 * jnp.einsum("bhk,bhkv->bhv", q, state)

    state, output = jax.lax.scan(token, state, [x.swapaxes(0, 1) for x in (q, k, v, g, b, w)])
    return output.swapaxes(0, 1), state


class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        jax.config.update("jax_platforms", "cpu" if os.environ["KILN_TEST_DEVICE"] == "cpu" else "cuda,cpu")
        jax.config.update("jax_default_matmul_precision", "highest")
        kiln.configure(mode="nearest", database=f"{FOLDER.name}/kiln.db", validate=True)

    def assert_close(self, got, wanted, tolerance=1e-4):
        self.assertEqual(jax.tree.structure(got), jax.tree.structure(wanted))
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
            self.assertEqual((a.shape, a.dtype), (b.shape, b.dtype))
            self.assertLessEqual(
                np.linalg.norm(np.float64(a) - np.float64(b)), tolerance * np.linalg.norm(np.float64(b))
            )

    def assert_matches(self, function, formula, *inputs):
        """Eagerly and transformed: in results, in gradients, and mapped over the first input and over the last."""

        def gradients(f):
            loss = lambda *given: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(*given)))  # noqa: E731
            return jax.grad(loss, range(len(inputs)))

        def scanned(f):
            return lambda x, *rest: jax.lax.scan(lambda _, row: (0, f(row, *rest)), 0, jnp.stack([x, x / 2]))[1]

        def mapped(f, at):
            def over(*given):
                return jax.vmap(lambda x: f(*given[:at], x, *given[at + 1 :]), -1)(
                    jnp.stack([given[at], given[at] / 2], -1)
                )

            return over

        self.assert_close(function(*inputs), formula(*inputs))
        for transform in (
            gradients,
            lambda f: gradients(scanned(jax.checkpoint(f))),
            lambda f: mapped(gradients(f), 0),
            lambda f: gradients(mapped(f, len(inputs) - 1)),
        ):
            self.assert_close(jax.jit(transform(function))(*inputs), jax.jit(transform(formula))(*inputs))


class Synapses(Case):
    def setUp(self):
        self.indices = event.connect(PRE, POST, 0.25, seed=1)

    def matrix(self, weight):
        return jnp.zeros((PRE, POST)).at[jnp.arange(PRE)[:, None], self.indices].add(weight)

    def scatter(self, spikes, weight, **options):
        return event.scatter(spikes, weight, self.indices, POST, **{"binary": False} | options)

    def test_scatter_and_gather(self):
        for weight in noise(PRE, 5), noise():
            self.assert_matches(self.scatter, lambda s, w: s @ self.matrix(w), noise(PRE), weight)
        gather = partial(event.gather, indices=self.indices)
        self.assert_matches(gather, lambda post, w: post @ self.matrix(w).T, noise(2, 3, POST), noise(PRE, 5))

    def test_tangents_and_transposes(self):
        spikes, weight, moves = noise(PRE), noise(PRE, 5), (noise(PRE), noise(PRE, 5))
        formula = lambda s, w: s @ self.matrix(w)  # noqa: E731
        self.assert_close(*(jax.jvp(f, (spikes, weight), moves) for f in (self.scatter, formula)))
        self.assert_close(
            *(jax.hessian(lambda s, f=f: jnp.sin(f(s, weight)).sum())(spikes) for f in (self.scatter, formula))
        )
        post = noise(POST)
        (back,) = jax.linear_transpose(lambda s: self.scatter(s, weight), spikes)(post)
        self.assert_close(back, event.gather(post, weight, self.indices))

    def test_derivatives_pass_straight_through_binary_spikes(self):
        spikes, weight, move = 3.0 * (noise(PRE) > 0), noise(1), noise(PRE)
        scatter = partial(self.scatter, weight=weight, binary=True, layout=event.prepare(self.indices, POST))
        self.assert_close(
            jax.jvp(scatter, (spikes,), (move,)), (spikes / 3 @ self.matrix(weight), move @ self.matrix(weight))
        )
        of_weight = jax.grad(lambda w: self.scatter(spikes > 0, w, binary=True).sum())(weight)
        self.assert_close(of_weight, 5 * spikes.sum(keepdims=True) / 3)

    def test_the_coba_example(self):
        said = python(Path(__file__).parents[2] / "examples/coba.py", "--neurons", "2000", "--ms", "300", KILN_DB="")
        self.assertTrue(15 < float(re.search(r"([\d.]+) Hz", said)[1]) < 35, said)


class Families(Case):
    def test_clifford(self):
        def complex_product(x, y):
            z = (x[0] + 1j * x[1]) * (y[0] + 1j * y[1])
            return jnp.stack([z.real, z.imag])

        def linear(x, weight, bias):
            return (x @ weight).at[0].add(bias)

        def connected(x, y, weight):
            z = jnp.stack(
                [x[0] * y[0] @ weight[0] - x[1] * y[1] @ weight[2], x[0] * y[1] @ weight[1] + x[1] * y[0] @ weight[3]]
            )
            return z / jnp.sqrt((z * z).mean(-1, keepdims=True) + 0.1)

        x, y, bare = noise(2, 6, 8), noise(2, 6, 8), {"signature": (0, 1), "gate": False}
        self.assert_matches(partial(clifford.product, **bare, normalize=False), complex_product, x, y)
        self.assert_matches(partial(clifford.fc_product, **bare, eps=0.1), connected, x, y, noise(4, 8, 4))
        parameters = noise(2, 8, 8), noise(8)
        self.assert_matches(partial(clifford.linear, signature=(0, 1)), linear, x, *parameters)
        layer = partial(clifford.layer, **bare, normalize=False)
        self.assert_matches(layer, lambda x, *rest: complex_product(x, linear(x, *rest)), x, *parameters)

    def test_cliffords_factors_broadcast_in_place(self):
        def complex_product(x, y):
            z = (x[..., 0] + 1j * x[..., 1]) * (y[..., 0] + 1j * y[..., 1])
            return jnp.stack([z.real, z.imag], -1)

        product = partial(clifford.product, signature=(0, 1), gate=False, normalize=False, blades="last")
        x, y = noise(3, 1, 4, 2), noise(5, 1, 2)
        self.assert_matches(product, complex_product, x, y)
        self.assert_close(product(x[0, 0], y[0]), complex_product(x[0, 0], y[0]))
        self.assertNotIn("broadcast_in_dim", jax.jit(product).lower(x, y).as_text())
        saved = jax.tree.leaves(jax.vjp(product, x, y)[1])
        self.assertLessEqual(max(array.size for array in saved), x.size)

    def test_cliffords_second_derivatives(self):
        def formula(x, y, weight):
            terms = x[..., :, None] * y[..., None, :] * jnp.array([[1, 1], [1, -1]])
            z = jnp.einsum("...fij,ijfo->...oij", terms, weight[jnp.array([[0, 1], [3, 2]])])
            z = jnp.stack([z[..., 0, 0] + z[..., 1, 1], z[..., 0, 1] + z[..., 1, 0]], -1)
            return z / jnp.sqrt((z * z).mean(-2, keepdims=True) + 0.1)

        def derivatives(f):
            def energy(x, weight):
                return jnp.sin(f(x, y, weight)).sum()

            of_forces = jax.grad(lambda *given: jnp.square(jax.grad(energy)(*given)).sum(), (0, 1))
            return jax.jit(lambda *at: (jax.jvp(energy, at, at), of_forces(*at), jax.hessian(energy)(*at)))(x, weight)

        x, y, weight = noise(3, 1, 4, 2), noise(2, 4, 2), noise(4, 4, 5)
        function = partial(clifford.fc_product, signature=(0, 1), gate=False, eps=0.1, blades="last")
        self.assert_close(derivatives(function), derivatives(formula))
        steps = jax.make_jaxpr(jax.grad(lambda x: function(x, y, weight).sum()))(x).eqns
        _, backward = (step.params["static"] for step in steps if step.primitive.name == "kiln")
        self.assertLessEqual({"output", "scale"}, {*backward.names})

    def test_gdn2(self):
        q, k, v, g, b, w = 0.3 * noise(6, 2, 5, 2, 8)
        inputs = q, k, v, -abs(g), b, w, noise(2, 2, 8, 8)
        self.assert_matches(lambda *x: gdn2.chunk_gdn2(*x[:6], 0.5, x[6], True), delta_rule, *inputs)
        self.assert_matches(
            lambda *x: gdn2.chunk_gdn2(*x[:6], 0.5, x[6], True)[1], lambda *x: delta_rule(*x)[1], *inputs
        )
        before = np.array(inputs[6])
        for step in gdn2.step, jax.jit(gdn2.step, static_argnames="scale"):
            self.assert_close(step(*inputs, scale=0.5), delta_rule(*inputs))
            np.testing.assert_array_equal(inputs[6], before)

    def test_special_cases_of_the_delta_rule(self):
        def raw(function, q, k, v, g, beta, state, a_log):
            options = {"scale": 0.5, "output_final_state": True, "use_gate_in_kernel": True}
            return function(q, k, v, g=g, beta=beta, initial_state=state, A_log=a_log, **options)

        @jax.jit
        def spelt_out(q, k, v, g, beta, state, a_log):
            g = -jnp.exp(a_log)[:, None] * jax.nn.softplus(g.reshape(*beta.shape, -1))
            return delta_rule(q, k, v, g, beta[..., None], beta[..., None], state)

        def by_summary(q, k, v, g, beta, first, a_log):
            state, transition = gdn2.summarize(k, v, g, beta, use_gate_in_kernel=True, A_log=a_log)
            return transition @ first + state

        q, k, v, g, b = 0.3 * noise(5, 2, 5, 2, 8)
        kda, gdn = ((q, k, v, decay, b[..., 0], noise(2, 2, 8, 8), noise(2)) for decay in (g, g[..., 0]))
        self.assert_matches(partial(raw, gdn2.chunk_gated_delta_rule), spelt_out, *gdn)
        self.assert_matches(by_summary, lambda *x: spelt_out(*x)[1], *kda)
        self.assert_close(raw(gdn2.fused_recurrent_gated_delta_rule, *gdn), spelt_out(*gdn))
        self.assert_close(raw(gdn2.fused_recurrent_kda, *kda), spelt_out(*kda))
        options = {"scale": 0.5, "use_gate_in_kernel": True, "A_log": gdn[6], "state_v_first": True}
        output, state = spelt_out(*gdn)
        got = gdn2.prefill(*gdn[:5], None, gdn[5].mT[::-1], jnp.array([1, 0]), **options)
        self.assert_close(got, (output, state.mT[::-1]))
        for name in "A_log", "cu_seqlens_cpu", "head_first", "initial_state":
            with self.assertRaisesRegex(kiln.InputError, name):
                gdn2.prefill(*gdn[:5], None, gdn[5], **{name: gdn[6]})
        with_states = jax.jit(partial(gdn2.chunk_kda, return_intermediate_states=True))
        with self.assertRaisesRegex(kiln.InputError, "cu_seqlens is traced"):
            with_states(*(x[:1] for x in kda[:5]), cu_seqlens=jnp.array([0, 5]))

    def test_convolution_with_repeats_and_padding(self):
        cells = random.integers(4, size=(40, 3))
        coords = np.concatenate([-(np.arange(40) >= 37)[:, None].astype(int), cells], 1).astype(np.int32)
        real = coords[:, :1] >= 0

        def net(x, same, down, up, bias):
            voxels = conv.Voxels(coords, padded=True)
            x = conv.convolve(x, same, voxels.submanifold_map(), bias)
            return conv.convolve(
                conv.convolve(x, down, voxels.strided_map()), up, voxels.strided_map(), transposed=True
            )

        def formula(x, same, down, up, bias):
            def apply(x, weight, side, stride, padding):
                grid = jnp.zeros((4, 4, 4, 4)).at[tuple(cells.T)].add(x * real)
                kernel, layout = weight.reshape(4, side, side, side, 4), ("NXYZC", "OXYZI", "NXYZC")
                return jax.lax.conv_general_dilated(
                    grid[None], kernel, [stride] * 3, padding, dimension_numbers=layout
                )[0]

            x = apply(x, same, 3, 1, "SAME")[tuple(cells.T)] + bias
            coarse = apply(x, down, 2, 2, "VALID")[tuple(cells.T // 2)]
            return jnp.einsum("ni,oni->no", coarse, up[:, cells % 2 @ np.array([4, 2, 1])]) * real

        self.assert_matches(net, formula, noise(40, 4), *(0.2 * noise(4, taps, 4) for taps in (27, 8, 8)), noise(4))

    def test_maps_pass_into_jit_and_levels_have_their_own_size(self):
        voxels = conv.Voxels(np.array([[0, 0, 0], [0, 0, 1], [5, 0, 0]]))
        x, weight = jnp.ones((3, 4)), jnp.ones((2, 8, 4))
        for y in (
            jax.jit(lambda: conv.convolve(x, weight, voxels.strided_map()))(),
            jax.jit(conv.convolve)(x, weight, voxels.strided_map()),
        ):
            self.assertEqual(sorted(y[:, 0].tolist()), [4, 8])
        self.assert_close(fuse.convolve(x, weight, voxels.strided_map(), epilogue="neg"), -y)
        self.assertRaisesRegex(
            kiln.InputError, "padded=True", jax.jit(lambda c: conv.Voxels(c).coarser().coords), voxels.coords
        )
        self.assertRaisesRegex(kiln.InputError, "does not fit", conv.Voxels, np.array([[2**32, 0, 0]]))

    def test_expressions(self):
        x, weight, scaled = noise(5, 8), noise(4, 8), "function(x, k) return x * k end"
        counts = jnp.arange(4)
        for k in 1, 1.0, 2.5:
            self.assert_close(jax.jit(lambda k=k: fuse.apply(scaled, x=counts, k=k))(), counts * k)
        self.assert_close(jax.jit(lambda k: fuse.apply(scaled, x=x, k=k))(2.5), x * 2.5)
        self.assert_close(jax.vmap(partial(fuse.apply, "softmax"))(x=x), jax.nn.softmax(x))
        self.assert_close(fuse.gemm(x, weight, epilogue="relu"), jax.nn.relu(x @ weight.T))

    def test_gradients_of_expressions(self):
        def block(x, weight):
            y = fuse.gemm(x, weight, epilogue="tanh")
            return fuse.apply("function(y) return mean(logsumexp(y, -1)) end", y=y) + fuse.gemm(x, weight).sum()

        def formula(x, weight):
            return jax.nn.logsumexp(jnp.tanh(x @ weight.T), -1).mean() + (x @ weight.T).sum()

        inputs = noise(2, 5, 8), noise(37, 8)
        for got, wanted in zip(*[jax.jit(jax.grad(f, (0, 1)))(*inputs) for f in (block, formula)], strict=True):
            self.assert_close(got, wanted)


class Binding(Case):
    def test_an_index_of_numpys_does_not_wrap_around(self):
        for index in 2**32 + 1, 2**32 - 1:
            with self.assertRaisesRegex(kiln.InputError, "indices has a value that does not fit in an int32"):
                event.scatter(jnp.ones(1), 1.0, np.array([[index]]), 4)

    def test_wrong_input_has_the_librarys_message(self):
        gemm, x = kiln.jax.op("gemm"), noise(2, 3, 8)
        self.assertRaisesRegex(kiln.InputError, "b has K=7 but a has K=8", jax.jit(gemm), x[0], noise(4, 7))
        self.assertRaisesRegex(kiln.InputError, "b has the type list", gemm, x[0], [1.0])
        traced = jax.jit(lambda eps: clifford.product(x, x, signature=(0, 1), eps=eps))
        self.assertRaisesRegex(kiln.InputError, "eps is an array; expected a number", traced, 0.1)
        with self.assertRaisesRegex(Exception, r"indices\[0,0\].*out of range"):
            event.scatter(jnp.ones(1), jnp.ones(1), jnp.full((1, 1), 9), 4).block_until_ready()

    def test_a_batch_is_sharded_and_a_weights_gradient_summed(self):
        table, halves = event.connect(PRE, POST, prob=0.2, seed=1), (PartitionSpec("d"), PartitionSpec())
        mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu"))
        layers = {
            (4, PRE): lambda x, w: fuse.gemm(x, w, epilogue="gelu"),  # which has a gradient of its own
            table.shape: lambda x, w: event.scatter(x, w, np.asarray(table), POST),  # which JAX transposes
        }
        for shape, layer in layers.items():
            whole = np.asarray(noise(6, PRE)), np.asarray(noise(*shape))
            sharded = jax.shard_map(layer, mesh=mesh, in_specs=halves, out_specs=halves[0])
            got, wanted = (
                jax.jit(jax.value_and_grad(lambda x, w, f=f: jnp.sin(f(x, w)).sum(), (0, 1)))(*whole)
                for f in (sharded, layer)
            )
            self.assert_close(got, wanted)
            with self.assertRaisesRegex(ValueError, "replicat"):  # the result differs from shard to shard
                jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=halves, out_specs=halves[1]))(*whole)

    def test_the_default_mode_tunes_during_a_scan(self):
        self.addCleanup(self.setUpClass)
        kiln.configure(database="")
        indices, spikes = event.connect(2000, 2000, 0.04, seed=0), noise(50, 2000) > 1
        run = jax.jit(lambda: jax.lax.map(lambda row: event.scatter(row, jnp.ones(1), indices, 2000).sum(), spikes))
        for _ in range(2):
            np.testing.assert_array_equal(run(), 80 * spikes.sum(1))
            self.assertEqual(kiln.wait()["left"], 0)

    def test_neither_framework_imports_the_other(self):
        python("-c", "import sys, kiln.jax; assert 'torch' not in sys.modules")
        python("-c", "import sys, kiln; kiln.torch_op('gemm'), kiln.conv, kiln.event; assert 'jax' not in sys.modules")
