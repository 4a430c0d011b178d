"""An op as PyTorch's dispatcher sees it, for the modes, subclasses and compilers that need to.

`torch.ops.kiln.FAMILY_NAME` serves every problem of one op, so its schema is the same for all: the problem, the names
of the arguments, and a list of each kind of those. It returns the outputs, and those that only the gradient takes.
A call that writes to an argument has another op, whose name ends in `_`.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true

from kiln._autograd import Context, in_function, least_entry, play_back, record
from kiln._derivatives import Run, folded
from kiln._errors import InputError
from kiln._forms import after, allocator, ambient, before, learn_and_run
from kiln._outlines import Outline, outline_of
from kiln._pytorch import assume, example_of, in_forward_mode, is_traced, keep_in_order, tracer
from kiln._signatures import Arguments, Call, Signature, bind

LISTS = "str problem, str names, Tensor[] tensors, float[] reals, SymInt[] integers, bool[] flags"
UNKNOWN_SIZE = 1009  # stands for one that depends on data; a prime is unlikely to equal another by chance


def packed(arguments: Arguments, written: Sequence[str]) -> tuple[str, list[Any], list[Any], list[Any], list[Any]]:
    """The names and the lists of a schema. Those of the written tensors come last."""
    kinds: list[tuple[type, ...]] = [(Tensor,), (float, SymFloat), (int, SymInt), (bool, SymBool)]
    lists: list[dict[str, Any]] = [{}, {}, {}, {}]
    for name, value in arguments.items():
        if name not in written:
            lists[[at for at, kind in enumerate(kinds) if isinstance(value, kind)][-1]][name] = value
    tensors, reals, integers, flags = lists
    names = " ".join([*tensors, *reals, *integers, *flags, *written])
    return names, [*tensors.values()], [*reals.values()], [*integers.values()], [bool(x) for x in flags.values()]


def unpacked(names: str, *lists: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names.split(), [value for each in lists for value in each], strict=True))


def assumed_equal(a: int, b: int) -> bool:
    """It guards sizes that are symbolic, and has those that depend on data checked at run time."""
    if not guard_or_true(a == b):
        return False
    assume(a == b)
    return True


def bind_traced(problem: str, arguments: Arguments, saves: bool = False) -> Call:
    example = partial(example_of, unknown=UNKNOWN_SIZE)
    return bind(ambient(problem, arguments), arguments, saves=saves, example=example, equal=assumed_equal)


def execute(problem: str, arguments: dict[str, Any], saves: bool) -> tuple[list[Tensor], list[Tensor]]:
    """For tensors with no data it only makes the outputs."""
    op, tensors = outline_of(problem).op, [x for x in arguments.values() if isinstance(x, Tensor)]
    if any(is_traced(x) for x in tensors):
        call = bind_traced(problem, arguments, saves)
        signature, _, outputs = allocator(call.signature)(tensors[0], call.extents)
    elif in_forward_mode() and not in_function.get() and any(x.is_floating_point() for x in tensors):
        raise NotImplementedError(f"{op} has no forward-mode derivative here")  # it cannot see whether any has one
    else:
        names, values = tuple(arguments), tuple(arguments.values())
        values = before[op](problem, names, values) if op in before else values
        signature, _, outputs = learn_and_run(problem, names, values, saves)
        if op in after:
            after[op](problem, names, values, outputs)
    return outputs[: signature.shown], outputs[signature.shown :]


# ---- Under vmap ----


def one_by_one(run: Run, size: int, problem: str, arguments: Arguments, axes: dict[str, int]) -> list[Tensor]:
    if not size:
        call = bind_traced(problem, first_of(arguments, axes))
        like = arguments[next(iter(axes))]
        return [y.new_empty(0, *y.shape) for y in allocator(call.signature)(like, call.extents)[2]]
    rows = [{name: arguments[name].select(axis, i) for name, axis in axes.items()} for i in range(size)]
    return [torch.stack(parts) for parts in zip(*[run(problem, {**arguments, **row}) for row in rows], strict=True)]


def first_of(arguments: Arguments, axes: dict[str, int]) -> dict[str, Any]:
    """The arguments of one call, as far as their shapes and dtypes go."""
    shapes = {name: [n for at, n in enumerate(arguments[name].shape) if at != axis] for name, axis in axes.items()}
    return {**arguments, **{name: arguments[name].new_empty(()).expand(shape) for name, shape in shapes.items()}}


def mapped(
    run: Run, size: int, problem: str, arguments: Arguments, axes: dict[str, int]
) -> tuple[list[Tensor], list[int]]:
    signature = bind_traced(problem, first_of(arguments, axes)).signature
    found = folded(signature, size, arguments, axes, run, torch)
    return found or (one_by_one(run, size, problem, arguments, axes), [0] * signature.shown)


# ---- The custom ops ----


def define(name: str, schema: str, body: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Any:  # noqa: ANN401
    op = torch.library.custom_op(f"kiln::{name}", body, mutates_args=mutates, schema=schema)
    op.register_fake(body)
    return op


def axes_of(names: str, dims: tuple[Any, ...], lists: Sequence[Sequence[Any]]) -> dict[str, int]:
    """Of the arguments that vmap maps."""
    found = unpacked(names, *[each or [None] * len(values) for each, values in zip(dims[2:], lists, strict=False)])
    return {name: axis for name, axis in found.items() if axis is not None}


def announce_gradient(signature: Signature, run: Run) -> None:
    """`torch.compile` may take a backward graph from its cache on disk, and never trace the steps.

    So their ops must exist beforehand, and the cache's key must change with them, as after an edit or an upgrade.
    """
    outlines = [Dispatcher(outline_of(step.problem), run).outline for step in signature.steps]
    wiring = json.dumps([signature.problem, signature.steps, outlines], sort_keys=True, default=vars)
    digest = hashlib.sha256(wiring.encode()).hexdigest()[:16]
    if digest not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += f" kiln:{digest}"


@cache
def functional_op(name: str, run: Run) -> Any:  # noqa: ANN401
    def body(problem: str, names: str, *rest: Any) -> tuple[list[Tensor], list[Tensor]]:  # noqa: ANN401
        return execute(problem, unpacked(names, *rest[:-1]), saves=rest[-1])

    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: tuple[list[Tensor], list[Tensor]]) -> None:
        problem, names, *lists, saves = inputs
        arguments = unpacked(names, *lists)
        signature, extents = bind_traced(problem, arguments, saves)
        if tracer() is not None:
            announce_gradient(signature, run)
        entry = least_entry(run, signature, tuple(arguments), ctx.needs_input_grad[2 : 2 + len(lists[0])])
        record(ctx, entry, extents, (*arguments.values(), *output[0], *output[1]))
        ctx.mark_non_differentiable(*output[1])
        ctx.empty = [None if each else [] for each in lists[1:]]  # as PyTorch wants the gradients of those lists

    def backward(ctx: Context, grads: list[Tensor | None], _: object) -> tuple[Any, ...]:
        return None, None, play_back(ctx, ctx.needs_input_grad[2], grads), *ctx.empty, None

    def vmap(info: Any, dims: tuple[Any, ...], problem: str, names: str, *rest: Any) -> Any:  # noqa: ANN401
        def again(problem: str, arguments: Arguments) -> Any:  # noqa: ANN401
            return op(problem, *packed(arguments, ()), rest[-1])[0]

        lists = rest[:-1]
        outputs, places = mapped(again, info.batch_size, problem, unpacked(names, *lists), axes_of(names, dims, lists))
        return (outputs, []), (places, [])

    op = define(name, f"({LISTS}, bool saves) -> (Tensor[], Tensor[])", body)
    op.register_autograd(backward, setup_context=setup_context)
    op.register_vmap(vmap)
    return getattr(torch.ops.kiln, name).default


def as_list(results: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results or ())


@cache
def writing_op(name: str, count: int) -> Any:  # noqa: ANN401
    """PyTorch lets it return no list. So it returns `count` tensors, of which any beyond the call's are empty."""

    def returned(results: list[Any]) -> Any:  # noqa: ANN401
        return results[0] if count == 1 else tuple(results) or None

    def body(problem: str, names: str, *lists: Any) -> Any:  # noqa: ANN401
        outputs = execute(problem, unpacked(names, *lists), saves=False)[0]
        return returned(outputs + [lists[-1][0].new_empty(0) for _ in range(count - len(outputs))])

    def vmap(info: Any, dims: tuple[Any, ...], problem: str, names: str, *lists: Any) -> Any:  # noqa: ANN401
        written, axes = names.split()[-len(lists[-1]) :], axes_of(names, dims, lists)
        for tensor in written:
            if tensor not in axes:
                raise InputError(f"{outline_of(problem).op} writes to {tensor}, so vmap must map that too")

        def again(problem: str, arguments: Arguments) -> list[Tensor]:
            return as_list(op(problem, *packed(arguments, written), [arguments[tensor] for tensor in written]))

        return returned(one_by_one(again, info.batch_size, problem, unpacked(names, *lists), axes)), returned(
            [0] * count
        )

    name += "_" if count == 1 else f"_{count}_"
    op = define(name, f"({LISTS}, Tensor(a!)[] written) -> ({', '.join(['Tensor'] * count)})", body, ("written",))
    op.register_vmap(vmap)
    return getattr(torch.ops.kiln, name).default


@cache
def checking_op(name: str) -> Any:  # noqa: ANN401
    """Of an op that writes nothing, and is run for what it reports."""

    def body(problem: str, names: str, *lists: Any) -> None:  # noqa: ANN401
        execute(problem, unpacked(names, *lists), saves=False)

    keep_in_order(define(name, f"({LISTS}) -> ()", body))
    return getattr(torch.ops.kiln, name).default


class Dispatcher:
    """Calls the custom ops of one op. Dynamo traces it. `run` is for the calls that its gradient makes."""

    def __init__(self, outline: Outline, run: Run) -> None:
        name, self.outline = outline.op.replace(".", "_"), outline
        self.op = functional_op(name, run) if outline.writable else checking_op(name)
        self.writing_op = writing_op(name, len(outline.outputs)) if outline.writable else None

    def __call__(self, problem: str, arguments: Arguments, written: list[str], saves: bool) -> list[Tensor]:
        lists = packed(arguments, written)
        if self.writing_op is None:
            return as_list(self.op(problem, *lists))
        if not written:
            return as_list(self.op(problem, *lists, saves)[0])
        results = self.writing_op(problem, *lists, [arguments[name] for name in written])
        return as_list(results)[: len(self.outline.results(arguments))]
