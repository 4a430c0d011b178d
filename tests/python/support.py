"""What the tests of the installed Python package share. They take their formulas in plain PyTorch from bench/."""

import os
import tempfile
import unittest
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import kiln
from kiln import _native

ROOT = Path(__file__).resolve().parents[2]
DEVICE = os.environ["KILN_TEST_DEVICE"]
GPU = DEVICE == "cuda"
FOLDER = tempfile.TemporaryDirectory()

needs_gpu = unittest.skipUnless(GPU, "it takes a GPU")
not_simulated = unittest.skipIf(DEVICE == "sim", "the kernels have no bearing on it")


def configure(**options):
    usual = {"mode": "nearest", "database": f"{FOLDER.name}/kiln.db", "validate": True}
    kiln.configure(**usual | {"host": "cpu" if GPU else DEVICE} | options)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def tensors_of(results):
    return [results] if isinstance(results, torch.Tensor) else [result for result in results if result is not None]


def scrambled(x):
    """The same values, with a last stride that is not 1."""
    return torch.stack([x, x], -1)[..., 0]


class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        torch.set_default_device("cuda" if GPU else None)
        configure()

    def setUp(self):
        torch.manual_seed(0)
        torch.compiler.reset()

    def assert_close(self, got, wanted, tolerance=2e-5):
        self.assertEqual(got.shape, wanted.shape)
        error = (got.detach().double() - wanted.detach().double()).norm()
        self.assertLessEqual(float(error), tolerance * float(wanted.detach().double().norm()))

    def assert_matches(self, function, formula, *inputs, tolerance=4e-5):
        """In results and gradients, against the formula in float64. The gradients that come in are not contiguous."""
        exact_inputs = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
        results, exact = tensors_of(function(*inputs)), tensors_of(formula(*exact_inputs))
        given = [scrambled(torch.randn_like(result)) for result in results]
        results += torch.autograd.grad(results, [x for x in inputs if x.requires_grad], given)
        exact += torch.autograd.grad(exact, [x for x in exact_inputs if x.requires_grad], [g.double() for g in given])
        for got, wanted in zip(results, exact, strict=True):
            self.assert_close(got, wanted, tolerance)

    def assert_compiles_once(self, function, make_inputs, sizes=(21, 37, 50), parameters=()):
        """One graph gives the eager results and gradients at every size."""
        torch.compiler.reset()
        compiled = torch.compile(function, dynamic=True, fullgraph=True)
        for i, size in enumerate(sizes):
            inputs, found = make_inputs(size), []
            leaves = [x for x in (*inputs, *parameters) if isinstance(x, torch.Tensor) and x.requires_grad]
            for way in function, compiled:
                with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
                    results = tensors_of(way(*inputs))
                grads = torch.autograd.grad(sum(x.sin().sum() for x in results), leaves) if leaves else ()
                found.append([*results, *grads])
            for wanted, got in zip(*found, strict=True):
                self.assert_close(got, wanted)

    def assert_replays(self, function, x):
        """A captured graph sees new values in `x`."""
        with torch.no_grad():
            function(x)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = function(x)
            x.copy_(x.flip(0))
            graph.replay()
            self.assert_close(result, function(x))

    def refuses(self, message):
        return self.assertRaisesRegex(kiln.InputError, message)

    def assert_needs_tensors(self, function, **tensors):
        """Anything else in the place of one is refused by name. They are passed in order."""
        for name in tensors:
            for wrong in None, [1.0]:
                with self.refuses(rf"\b{name} (is missing|has the type {type(wrong).__name__}; expected Tensor)"):
                    function(*(tensors | {name: wrong}).values())


@contextmanager
def spying(on_error=None):
    """Lists each eager call's problem and arguments. `on_error` has the arguments of one that is not tuned."""
    calls, apply = [], _native.apply

    def spy(contexts, forms, names, values, dispatched):
        arguments = dict(zip(names, values, strict=True))
        reals = {name: value for name, value in arguments.items() if isinstance(value, float)}

        def noting(form):
            def allocate(*given):
                signature, _, outputs = result = made[:] = form.allocate(*given)
                inputs = {name: arguments[name].contiguous() for name in signature.inputs} | reals
                calls.append((signature.problem, inputs | dict(zip(signature.output_names, outputs, strict=True))))
                return result

            return form._replace(allocate=allocate)

        made = []
        try:
            return apply(contexts, [noting(form) for form in forms], names, values, dispatched)
        except kiln.NotTunedError as error:
            on_error(error, calls[-1][1])
            return tuple(made)

    with mock.patch.object(_native, "apply", spy):
        yield calls
