"""Plasticity refuses the transpose of another wiring, with no validation, and changes no wrong weight."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import kiln
from kiln import event
from kiln.jax import event as jax_event
from tests.python.support import GPU, Case, configure

pytestmark = pytest.mark.devices("sim", "cuda")

PRE, CONN, POST = 450, 200, 50  # several times the synapses that a call audits
STALE = "places was not made from this wiring"
TABLE = np.random.default_rng(0).integers(-1, POST, (PRE, CONN), dtype=np.int32)
FIRED = np.arange(POST) == 7
FREE, TAKEN = (tuple(np.argwhere(np.equal(TABLE, target))[0]) for target in (-1, 7))


def settle():
    """Bad data fails the next call after the kernel that met it."""
    if GPU:
        torch.cuda.synchronize()
    event.connect(1, 1, 1)


class Rewiring(Case):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        configure(validate=False)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        jax.config.update("jax_platforms", "cuda,cpu" if GPU else "cpu")

    def setUp(self):
        super().setUp()
        self.indices, self.weight = torch.tensor(TABLE), torch.zeros(PRE, CONN)
        self.by_target, self.fired = event.transpose(self.indices, POST), torch.tensor(FIRED)

    def learn(self, trace, on_post=event.on_post):
        on_post(self.fired, trace, self.weight, self.indices, self.by_target)
        settle()

    def test_pytorch_notices_one_new_synapse_at_once(self):
        compiled = torch.compile(event.on_post, fullgraph=True, backend="aot_eager")
        for on_post in event.on_post, compiled:
            self.setUp()
            self.learn(torch.ones(PRE), on_post)
            self.indices[FREE] = 7
            with self.refuses(STALE):
                self.learn(torch.ones(PRE), on_post)
            self.by_target = event.transpose(self.indices, POST)
            self.weight.zero_()
            self.learn(torch.ones(PRE), on_post)
            self.assertTrue(torch.equal(self.weight, (self.indices == 7).float()))

    def test_a_table_that_was_made_in_inference_mode(self):
        with torch.inference_mode():
            self.setUp()
            self.learn(torch.ones(PRE))
            self.indices[FREE] = 7
            with self.refuses(STALE):
                self.learn(torch.ones(PRE))

    def test_the_audit_finds_an_edit_that_pytorch_does_not_count(self):
        self.indices.data[FREE] = 8
        with self.refuses(STALE):
            for step in range(100):
                self.learn(torch.full((PRE,), 0.99**step))

    def test_jax_leaves_the_weight_of_a_moved_synapse(self):
        by_target, moved = jax_event.transpose(TABLE, POST), jnp.asarray(TABLE).at[TAKEN].set(8)
        weight = jax.jit(jax_event.on_post)(FIRED, jnp.ones(PRE), jnp.zeros((PRE, CONN)), moved, by_target)
        np.testing.assert_array_equal(weight, moved == 7)
        with self.assertRaisesRegex((kiln.InputError, jax.errors.JaxRuntimeError), STALE):
            jax_event.connect(1, 1, 1, seed=0).block_until_ready()
