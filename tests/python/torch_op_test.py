"""kiln.torch_op, on every op: the eager path and the dispatcher's, derivatives, and PyTorch's transforms."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.functional import layer_norm
from torch.utils._python_dispatch import TorchDispatchMode

import kiln
from kiln import _outlines, _signatures
from tests.python.scenery import scene
from tests.python.support import DEVICE, Case, configure, needs_gpu, noise, not_simulated, tensors_of
from tests.support.harness import snippets

pytestmark = pytest.mark.devices("cpu", "cuda")

op = kiln.torch_op
PAGE = "docs/layer-norm.md"


class Calls(TorchDispatchMode):
    """Notes the calls of Kiln's custom ops, and so makes each call take the dispatcher."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += [(func, args)] * (func.namespace == "kiln")
        return func(*args, **kwargs or {})


@cache
def examples():
    """A call of each op, but for those that only gradients call."""
    coords, table = scene(40), torch.randint(12, (10, 4), dtype=torch.int32)
    neighbor, plane = op("conv.neighbors")(coords), {"p": 2, "eps": 0.1}
    ragged = {"indices": table.flatten(), "offsets": torch.tensor([0, 3, 3, 33, 40])}
    plastic = {"weight": torch.randn(40), **ragged}
    by_target = dict(zip(("sources", "starts", "places"), op("event.transpose")(**ragged, n_post=12), strict=True))
    ring = {"ring": torch.randn(3, 12), "position": torch.ones(1, dtype=torch.int32)}
    x, y = noise(4, 6, 8), noise(4, 6, 8)
    tokens = {name: 0.3 * noise(2, 5, 2, 8).detach() for name in ("query", "key", "value", "erase", "write")}
    tokens["log_decay"] = -torch.rand(2, 5, 2, 8)
    learnt = {name: each.clone().requires_grad_() for name, each in tokens.items()}
    return {
        "clifford.fc_product": {"x": x, "y": y, "weight": noise(10, 8, 4), **plane},
        "clifford.gate": {"x": x, "p": 2},
        "clifford.layer": {"x": x, "linear_weight": noise(3, 8, 8), "linear_bias": noise(8), **plane},
        "clifford.linear": {"x": x, "weight": noise(3, 8, 4), "bias": noise(4), "p": 2},
        "clifford.norm": {"x": x, **plane},
        "clifford.product": {"x": x, "y": y, "weight": noise(8, 10), **plane},
        "conv.batch_norm": {"input": noise(40, 4), "weight": noise(4), "skip": noise(40, 4), "activation": "silu"},
        "conv.downsample": {"coords": coords, "stride": (2, 1, 2)},
        "conv.forward": {"input": noise(40, 4), "weight": noise(8, 27, 4), "neighbor": neighbor, "bias": noise(8)},
        "conv.from_dense": {"dense": noise(2, 3, 8, 8, 8), "coords": coords},
        "conv.narrow": {"indices": torch.arange(5)},
        "conv.neighbors": {"coords": coords, "kernel": 3},
        "conv.occupied": {"dense": torch.randn(2, 1, 3, 3, 3).relu(), "M": 54},
        "conv.pool": {"input": noise(40, 4), "neighbor": neighbor},
        "conv.prune": {"coords": coords, "keep": coords[:, 1] > 3, "M": 40},
        "conv.repeats": {"coords": coords},
        "conv.running_statistics": {
            "statistics": 2 + torch.rand(3, 4),
            "mean": torch.zeros(4),
            "variance": torch.ones(4),
        },
        "conv.sites": {"coords": coords, "stride": 2, "M": 320},
        "conv.to_dense": {"input": noise(40, 3), "coords": coords, "B": 2, "X": 8, "Y": 8, "Z": 8},
        "conv.unchanged": {"indices": table[0], "copy": table[0].clone()},
        "conv.voxelize": {"points": noise(30, 4), "M": 30, "size_x": 0.5},
        "event.connect": {"n_pre": 5, "n_post": 9, "n_conn": 2, "seed": 3},
        "event.csr_gather": {"post": noise(3, 12), "weight": noise(40), **ragged},
        "event.csr_scatter": {"spikes": noise(4), "weight": noise(40), **ragged, "n_post": 12, "binary": False},
        "event.gather": {"post": noise(3, 12), "weight": noise(10, 4), "indices": table},
        "event.prepare": {"indices": table, "n_post": 12},
        "event.random_gather": {"post": noise(12), "weight": noise(1), "n_pre": 10, "n_conn": 3},
        "event.random_scatter": {"spikes": noise(10), "weight": noise(1), "n_post": 12, "n_conn": 3},
        "event.receive": ring,
        "event.scatter": {"spikes": noise(10), "weight": noise(), "indices": table, "n_post": 12, "binary": False},
        "event.send": {
            "spikes": torch.randn(10),
            "weight": torch.ones(1),
            "indices": table,
            "delays": table % 3,
            **ring,
        },
        "event.stdp_post": {"spikes": torch.randn(12), "trace": torch.randn(4), **plastic, **by_target},
        "event.stdp_pre": {"spikes": torch.randn(4), "trace": torch.randn(12), **plastic, "low": 0.0},
        "event.transpose": {"indices": table, "n_post": 12},
        "fuse": {"fn": "function(x, k) return x * k, exp(x) end", "x": x, "k": 3},
        "gdn2.forward": {**learnt, "initial_state": noise(2, 2, 8, 8), "final_state": True, "scale": 0.5},
        "gdn2.step": {**tokens, "state": torch.randn(2, 2, 8, 8)},
        "gemm": {"a": noise(5, 8), "b": noise(4, 8)},
    }


OPAQUE = "conv.schedule", "event.prepare"  # whose outputs have bytes that mean nothing
WRITTEN = {
    "conv.running_statistics": ("mean", "variance"),
    "event.receive": ("ring", "position"),
    "event.send": ("ring",),
    "event.stdp_post": ("weight",),
    "event.stdp_pre": ("weight",),
    "gdn2.step": ("state",),
}


def with_gradients(name, arguments):
    written = {key: x.clone() for key, x in arguments.items() if key in WRITTEN.get(name, ())}
    results = op(name)(**arguments | written)
    results = [] if results is None else tensors_of(results)
    leaves = [x for x in arguments.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    grads = torch.autograd.grad(sum(y.sin().sum() for y in results), leaves) if leaves else ()
    return [*results, *grads, *written.values()]


class EveryOp(Case):
    def test_it_passes_opcheck(self):
        with Calls() as calls:
            for name, arguments in examples().items():
                with_gradients(name, arguments)
        checked = set()
        for func, args in calls.seen:
            name = args[0].split()[0]
            tests = "test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"
            learns = name in examples() and not any(word.startswith("grad_") for word in args[1].split())
            tensors = [x.detach().requires_grad_(learns and x.requires_grad) for x in args[2]]
            with self.subTest(name):
                torch.library.opcheck(
                    func, (*args[:2], tensors, *args[3:]), test_utils=tests[: 3 if name in OPAQUE else 4]
                )
            checked.add(name)
        self.assertEqual(checked, {row["name"] for row in kiln.ops()["ops"]})

    def test_the_eager_path_gives_what_the_dispatchers_does(self):
        for name, arguments in examples().items():
            with self.subTest(name):
                eager = with_gradients(name, arguments)
                with Calls():
                    dispatched = with_gradients(name, arguments)
                for got, wanted in zip(eager, dispatched, strict=True):
                    self.assertEqual(got.shape, wanted.shape)
                    if name not in OPAQUE:
                        torch.testing.assert_close(got, wanted)

    def test_a_warm_call_is_one_native_call_under_a_default_device_too(self):
        for name, arguments in examples().items():
            with self.subTest(name), torch.device(DEVICE), torch.device(DEVICE):
                with_gradients(name, arguments)
                with (
                    mock.patch.object(_outlines, "setting", side_effect=AssertionError),
                    mock.patch.object(_signatures, "classify", side_effect=AssertionError),
                    mock.patch("kiln._custom_ops.execute", side_effect=AssertionError),
                ):
                    with_gradients(name, arguments)

    def test_vmap_of_each_input_gives_what_a_loop_does(self):
        for name, arguments in examples().items():
            floats = [key for key, x in arguments.items() if isinstance(x, torch.Tensor) and x.is_floating_point()]
            for key in floats if name not in WRITTEN else ():

                def call(x, name=name, arguments=arguments, key=key):
                    return tensors_of(op(name)(**arguments | {key: x}))[0]

                stack = torch.stack([arguments[key].detach() * factor for factor in (1, 0.5, 0.25)], -1)
                ways = [call, torch.func.grad(lambda x: call(x).sin().sum())][: 1 + arguments[key].requires_grad]
                for way in ways:
                    with self.subTest(name, mapped=key):
                        self.assert_close(torch.vmap(way, -1)(stack), torch.stack([way(x) for x in stack.unbind(-1)]))

    def test_vmap_takes_an_ops_own_batch(self):
        arguments = examples()["event.scatter"]
        with Calls() as calls:
            torch.vmap(lambda spikes: op("event.scatter")(**arguments | {"spikes": spikes}))(torch.randn(7, 10))
        self.assertEqual(len(calls.seen), 1)

    def test_vmap_of_an_op_that_writes(self):
        arguments, states = examples()["gdn2.step"], torch.randn(3, 2, 2, 8, 8)
        step, wanted = lambda state: op("gdn2.step")(**arguments | {"state": state}), states.clone()
        self.assert_close(torch.vmap(step)(states), torch.stack([step(state) for state in wanted]))
        self.assert_close(states, wanted)
        with self.refuses("writes to state, so vmap must map that too"):
            torch.vmap(lambda query: op("gdn2.step")(**arguments | {"query": query}))(arguments["query"][None])


@not_simulated
class Derivatives(Case):
    def test_a_convolution_finds_its_own_transpose(self):
        def formula(input, weight):
            return torch.einsum("mvi,ovi->mo", torch.cat([input, 0 * input[:1]])[neighbor.long()], weight)

        neighbor = examples()["conv.forward"]["neighbor"][:25]
        convolve, inputs = partial(op("conv.forward"), neighbor=neighbor), (noise(40, 4), noise(8, 27, 4))
        self.assert_matches(convolve, formula, *inputs)
        self.assert_close(torch.func.jvp(convolve, inputs, inputs)[1], 2 * formula(*inputs))

    def test_only_what_a_gradient_needs_is_saved(self):
        arguments, saved = examples()["conv.forward"], []
        frozen = {name: arguments[name].detach() for name in ("weight", "bias")}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            op("conv.forward")(**arguments | frozen)
        self.assertEqual({x.data_ptr() for x in saved}, {arguments[name].data_ptr() for name in ("weight", "neighbor")})

    def test_an_output_with_no_gradient_is_refused(self):
        _, hidden = op("clifford.layer")(**examples()["clifford.layer"], hidden=True)
        self.assertRaisesRegex(NotImplementedError, "no gradient for its output hidden", hidden.sum().backward)

    def test_a_write_is_seen_by_autograd(self):
        arguments, post, factor = examples()["event.scatter"], torch.ones(12), noise(12)
        product = factor * post
        with self.refuses("no gradient where it writes"):
            op("event.scatter accumulate=true")(**arguments, post=post)
        with torch.no_grad():
            op("event.scatter accumulate=true")(**arguments, post=post)
            self.assert_close(post, 1 + op("event.scatter")(**arguments))
        self.assertRaisesRegex(RuntimeError, "modified by an inplace operation", product.sum().backward)


class Watchers(Case):
    def test_the_profiler_names_the_op(self):
        with torch.profiler.profile() as profile:
            with_gradients("clifford.product", examples()["clifford.product"])
        self.assertLessEqual(
            {"kiln::clifford_product", "kiln::clifford_product_backward"}, {e.name for e in profile.events()}
        )

    def test_a_subclass_sees_the_op(self):
        subclass = type("Marked", (torch.Tensor,), {})
        self.assertIsInstance(op("gemm")(torch.ones(2, 8).as_subclass(subclass), torch.ones(4, 8)), subclass)

    def test_wrong_input_has_the_librarys_message(self):
        a = torch.ones(2, 8)
        for message, arguments in {
            "b has K=7 but a has K=8": {"b": torch.ones(4, 7)},
            "the tensor b is missing": {},
            "b_layout is 'x'": {"b": a, "b_layout": "x"},
            "unknown scalar 'alpha'|no.* alpha|alpha": {"b": a, "alpha": 2},
            "b has the type dict; expected Tensor": {"b": {}},
        }.items():
            with self.refuses(message):
                op("gemm")(a, **arguments)
        self.assertRaisesRegex(TypeError, "a is given twice", op("gemm"), a, a=a)
        self.assertRaisesRegex(TypeError, "at most 2 tensors by position: a, b", op("gemm"), a, a, a)
        self.assertRaisesRegex(kiln.InputError, "did you mean 'gemm'", op, "gemmm")


COMPILED_TRAINING = """
import kiln, torch
torch.manual_seed(0)
x, weight, given = torch.randn(9, 24, requires_grad=True), torch.randn(24), torch.randn(9, 24)
torch.compile(kiln.torch_op("norm.layer"), fullgraph=True)(x, weight).backward(given)
print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"], float(x.grad.norm()))
"""


class AUsersOp(Case):
    """The layer norm of the manual."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        (cls.folder / "norm").mkdir()
        for source in snippets(PAGE, "lua"):
            (cls.folder / source.split()[1]).write_text(source)
        configure(op_path=cls.folder)
        cls.addClassCleanup(configure)
        cls.norm = op("norm.layer")

    def test_the_page_runs(self):
        environment = os.environ | {"KILN_DB": "", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for command in (
            ["sh", "-ec", *snippets(PAGE, "sh")],
            *([sys.executable, "-c", text] for text in snippets(PAGE, "python")),
        ):
            done = subprocess.run(
                command, cwd=self.folder, env=environment, capture_output=True, text=True, check=False
            )
            self.assertEqual(done.returncode, 0, done.stderr)

    def test_gradients(self):
        for norm in partial(self.norm, eps=0.5), op("norm.layer eps=0.5"):
            self.assert_matches(norm, lambda x, w: layer_norm(x, [24], w, eps=0.5), noise(9, 24), noise(24))

    def test_compiled_and_exported(self):
        self.assert_compiles_once(lambda x, w: self.norm(x, w, eps=0.5), lambda rows: (noise(rows, 24), noise(24)))
        module = type("Norm", (torch.nn.Module,), {"forward": lambda _, x, w: self.norm(x, w)})()
        program = torch.export.export(
            module, (noise(5, 24), noise(24)), dynamic_shapes=({0: torch.export.Dim("B")}, None)
        )
        self.assert_matches(program.module(), lambda x, w: layer_norm(x, [24], w), noise(9, 24), noise(24))

    def test_a_later_process_trains_from_the_compilers_cache_until_the_gradient_changes(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        norm = shutil.copytree(self.folder / "norm", folder / "norm")
        environment = os.environ | {"KILN_DB": "", "KILN_OP_PATH": folder, "TORCHINDUCTOR_CACHE_DIR": folder / "cache"}

        def train():
            printed = subprocess.check_output([sys.executable, "-c", COMPILED_TRAINING], env=environment)
            return [float(word) for word in printed.split()]

        hits, size = train()
        self.assertEqual((hits, train()), (0, [1, size]))
        forward, backward = ((norm / name).read_text() for name in ("layer.lua", "layer_backward.lua"))
        (norm / "doubled.lua").write_text(backward.replace("dtype(scale *", "dtype(2 * scale *"))
        (norm / "layer.lua").write_text(forward.replace("norm.layer_backward", "norm.doubled"))
        self.assertEqual(train(), [0, 2 * size])

    def test_autocast_takes_the_widest_dtype(self):
        x, weight = noise(9, 24, dtype=torch.bfloat16), noise(24)
        with torch.autocast(DEVICE, torch.bfloat16):
            self.assert_close(self.norm(x, weight), layer_norm(x.float(), [24], weight))

    def test_it_can_be_copied_with_a_module(self):
        x, weight = noise(9, 24), noise(24)
        for twin in copy.deepcopy(self.norm), pickle.loads(pickle.dumps(self.norm)):
            self.assert_close(twin(x, weight), self.norm(x, weight))

    @needs_gpu
    def test_in_a_graph(self):
        self.assert_replays(lambda x: self.norm(x, x[0]), torch.randn(7, 24))
