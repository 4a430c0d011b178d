"""kiln.event, against dense matrices."""

from functools import partial

import numpy as np
import pytest
import torch

from kiln import event
from tests.python.support import Case, needs_gpu, noise, not_simulated

pytestmark = pytest.mark.devices("cpu", "sim", "cuda")

PRE, CONN, POST = 12, 5, 9


def matrix(weight, indices, n_post=POST):
    return weight.new_zeros(len(indices), n_post).scatter_add(1, indices.long(), weight.expand(indices.shape))


def spikes_of(*shape):
    return (torch.rand(shape) < 0.4).float().requires_grad_()


class Functions(Case):
    def setUp(self):
        super().setUp()
        self.indices = torch.randint(POST, (PRE, CONN), dtype=torch.int32)
        self.scatter = partial(event.scatter, indices=self.indices, n_post=POST)
        self.gather = partial(event.gather, indices=self.indices)

    def test_scatter(self):
        def formula(spikes, weight):
            return spikes @ matrix(weight, self.indices)

        self.assert_matches(self.scatter, formula, spikes_of(PRE), noise())
        self.assert_matches(partial(self.scatter, binary=False), formula, noise(2, 3, PRE), noise(PRE, CONN))

    def test_gather(self):
        self.assert_matches(self.gather, lambda x, w: x @ matrix(w, self.indices).T, noise(6, POST), noise(PRE, CONN))

    @not_simulated
    def test_derivatives_match_finite_differences_both_ways(self):
        for function, size in (partial(self.scatter, binary=False), PRE), (self.gather, POST):
            inputs = noise(size, dtype=torch.float64), noise(PRE, CONN, dtype=torch.float64)
            self.assertTrue(torch.autograd.gradcheck(function, inputs, check_forward_ad=True, nondet_tol=1e-12))

    @not_simulated
    def test_tangents_pass_through_binary_spikes(self):
        spikes, weight, d_spikes, d_weight = spikes_of(PRE), noise(1), noise(PRE), noise(1)
        _, tangent = torch.func.jvp(self.scatter, (3 * spikes, weight), (d_spikes, d_weight))
        self.assert_close(tangent, d_spikes @ matrix(weight, self.indices) + spikes @ matrix(d_weight, self.indices))

    @not_simulated
    def test_a_tangent_of_a_weights_gradient_is_refused(self):
        spikes, weight = spikes_of(PRE), noise(1)
        gradient = torch.func.grad(lambda weight: self.scatter(spikes, weight).square().sum())
        self.assertRaisesRegex(NotImplementedError, "weight_grad", torch.func.jvp, gradient, (weight,), (weight,))

    @not_simulated
    def test_compiled(self):
        def round_trip(spikes, weight):
            return event.gather(event.scatter(spikes, weight, self.indices, POST), weight, self.indices)

        self.assert_compiles_once(round_trip, lambda n: (spikes_of(n, PRE), noise(PRE, CONN)))

    @not_simulated
    def test_wrong_input(self):
        with self.refuses(r"indices\[\d+,\d+\].* is out of range"):
            event.scatter(spikes_of(PRE), noise(1), self.indices, 3)
        with self.refuses("indices is f32"):
            event.gather(noise(POST), noise(1), self.indices.float())

    def test_int64_indices_numpy_sizes_and_a_weight_of_rank_0(self):
        spikes, weight, indices = spikes_of(PRE), torch.tensor(0.5, requires_grad=True), self.indices.long()
        for layout in None, event.prepare(indices, np.int64(POST)):
            scatter = partial(event.scatter, indices=indices, n_post=np.int64(POST), layout=layout)
            self.assert_matches(scatter, lambda x, w: x @ matrix(w, indices), spikes, weight)

    def test_a_gather_and_a_scatters_gradient_read_the_layout_as_it_should_be(self):
        indices = torch.randint(200, (PRE, 64), dtype=torch.int32)
        tables = {"indices": indices, "layout": event.prepare(indices, 200)}
        indices[3] = 5
        gather, scatter = partial(event.gather, **tables), partial(event.scatter, n_post=200, **tables)
        self.assert_matches(gather, lambda y, w: matrix(w, indices, 200) @ y, noise(200), noise(1))
        self.assert_matches(scatter, lambda x, w: x @ matrix(w, indices, 200), spikes_of(PRE), noise(1))

    def test_a_layout_follows_edits_of_its_table(self):
        spikes, weight, layout = torch.ones(PRE), torch.ones(1), event.prepare(self.indices, POST)
        self.indices.fill_(2)
        self.assert_close(self.scatter(spikes, weight, layout=layout), spikes @ matrix(weight, self.indices))
        other = torch.full_like(self.indices, 7)
        self.assert_close(event.scatter(spikes, weight, other, POST, layout=layout), spikes @ matrix(weight, other))
        with self.refuses(f"layout was made for .* n_post={POST}"):
            event.scatter(spikes, weight, other, POST + 1, layout=layout)

    @not_simulated
    def test_wrong_types(self):
        table = {"weight": noise(1), "indices": self.indices}
        self.assert_needs_tensors(lambda *tensors: event.scatter(*tensors, POST), spikes=spikes_of(PRE), **table)
        self.assert_needs_tensors(event.gather, post=noise(POST), **table)
        self.assert_needs_tensors(lambda indices: event.prepare(indices, POST), indices=self.indices)


class Modules(Case):
    def test_each_draws_its_own_wiring_from_pytorchs_generator(self):
        def tables():
            torch.manual_seed(5)
            return [event.FixedProbability(PRE, 200, 0.25).indices for _ in range(2)]

        first, again = tables(), tables()
        self.assertFalse(torch.equal(*first))
        self.assertTrue(all(map(torch.equal, first, again)))

    def test_a_prepared_one_follows_its_table(self):
        synapses, spikes = event.FixedProbability(PRE, 200, 0.25, prepared=True), torch.ones(PRE)
        edits = (
            lambda: synapses.indices.fill_(3),
            lambda: synapses.indices[2:5].add_(100),
            lambda: setattr(synapses, "indices", torch.randint(200, (PRE, 7), dtype=torch.int32)),
        )
        for edit in edits:
            synapses(spikes)
            edit()
            self.assert_close(synapses(spikes), spikes @ matrix(synapses.weight, synapses.indices, 200))

    @not_simulated
    def test_a_state_for_another_n_post_does_not_load(self):
        wide, narrow = event.FixedProbability(PRE, 200, 0.25), event.FixedProbability(PRE, 100, 0.5)
        before = narrow.indices.clone()
        with self.refuses("saved for n_post=200, but the module has n_post=100"):
            narrow.load_state_dict(wide.state_dict())
        with self.refuses("expected -1 or a target below n_post=100"):
            narrow.load_state_dict({"weight": wide.weight, "indices": wide.indices})
        self.assertTrue(torch.equal(narrow.indices, before))

    @not_simulated
    def test_a_state_of_the_table_and_weight_alone_loads(self):
        first, second = (event.FixedProbability(PRE, 200, 0.25) for _ in range(2))
        second.load_state_dict({"weight": first.weight, "indices": first.indices})
        self.assertTrue(torch.equal(second.indices, first.indices))

    def test_a_loaded_table_gets_its_own_layout(self):
        make = partial(event.FixedProbability, PRE, 200, 0.25, 0.5, distinct=True, prepared=True)
        first, second = make(seed=1), make(seed=2**63 + 5)
        self.assertEqual(first.indices.shape, (PRE, 50))
        self.assertFalse(torch.equal(first.layout, second.layout))
        second.load_state_dict(first.state_dict())
        spikes = spikes_of(PRE).bool()
        self.assert_close(second(spikes), spikes.float() @ matrix(first.weight, first.indices, 200))

    @not_simulated
    def test_compiled(self):
        synapses = event.FixedProbability(PRE, 200, 0.25)
        self.assert_compiles_once(synapses, lambda n: (spikes_of(n, PRE),), parameters=[synapses.weight])

    @not_simulated
    def test_it_can_be_made_without_memory_first(self):
        make = partial(event.FixedProbability, PRE, 200, 0.25, 0.5, seed=3, prepared=True)
        wanted, spikes = make(), spikes_of(PRE)
        reset, loaded = make(device="meta").to_empty(device=spikes.device), make(device="meta")
        reset.reset_parameters()
        loaded.load_state_dict(wanted.state_dict(), assign=True)
        for synapses in reset, loaded:
            self.assert_close(synapses(spikes), wanted(spikes))

    @not_simulated
    def test_an_exported_program_refuses_tangents(self):
        spikes = spikes_of(PRE).detach()
        for learns in True, False:
            synapses = event.FixedProbability(PRE, 200, 0.25).requires_grad_(learns)
            program = torch.export.export(synapses, (spikes,)).module()
            self.assertRaisesRegex(NotImplementedError, "forward-mode", torch.func.jvp, program, (spikes,), (spikes,))

    @not_simulated
    def test_autocast_leaves_the_weights_dtype(self):
        synapses = event.FixedProbability(PRE, POST, 0.6, shared=False)
        with torch.autocast(synapses.weight.device.type, torch.bfloat16):
            post = synapses(spikes_of(PRE).bfloat16())
            pre = event.gather(post.bfloat16(), synapses.weight, synapses.indices)
        self.assertEqual((post.dtype, pre.dtype), (torch.float32, torch.float32))

    @needs_gpu
    def test_in_a_graph(self):
        self.assert_replays(event.FixedProbability(PRE, 200, 0.25), spikes_of(PRE))
