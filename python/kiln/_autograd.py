"""Puts an op's gradient on PyTorch's tape. The eager path, the custom ops and `torch.func` all record in this way."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kiln._derivatives import Run, gradients, plan_for, tangents
from kiln._forms import Result
from kiln._outlines import Names
from kiln._pytorch import direct_apply
from kiln._signatures import Arguments, Call, Extents, Signature

Context = Any  # autograd's, which takes any attribute
Picker = Callable[[Sequence[Any]], Sequence[Any]]  # from a call's inputs and then its outputs

in_function = ContextVar("in_function", default=False)  # `Transformed` is taking care of tangents


class Entry(NamedTuple):
    """What goes on the tape for calls of one signature that need the same gradients."""

    run: Run
    signature: Signature
    names: Names  # of the inputs of the autograd function
    kept: Names
    pick_kept: Picker
    pick_scalars: Picker


def picker(places: list[int]) -> Picker:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def entry_for(run: Run, signature: Signature, names: Names, kept: Names) -> Entry:
    places = {name: at for at, name in enumerate(names + signature.output_names)}
    pickers = (picker([places[name] for name in wanted]) for wanted in (kept, signature.scalars))
    return Entry(run, signature, names, kept, *pickers)


def least_entry(run: Run, signature: Signature, names: Names, needs: Sequence[bool]) -> Entry:
    return entry_for(run, signature, names, plan_for(signature, tuple(compress(names, needs))).reads)


def record(ctx: Context, entry: Entry, extents: Extents, everything: Sequence[Any]) -> None:
    """`everything` is the inputs and then the outputs."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*entry.pick_kept(everything))
    ctx.kiln = entry, extents, entry.pick_scalars(everything)


def play_back(ctx: Context, needs: Sequence[bool], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradient of each of the first inputs, or None."""
    (run, signature, names, kept, *_), extents, scalars = ctx.kiln
    given = {name: grad for name, grad in zip(signature.output_names, grads, strict=False) if grad is not None}
    if not given:
        return [None] * len(needs)

    def zeros(shape: list[int], dtype: str) -> Tensor:
        return next(iter(given.values())).new_zeros(shape, dtype=getattr(torch, dtype))

    saved = dict(zip(kept + signature.scalars, (*ctx.saved_tensors, *scalars), strict=True))
    found = iter(gradients(Call(signature, extents), saved, given, tuple(compress(names, needs)), run, zeros))
    return [next(found) if need else None for need in needs]


class Recorded(torch.autograd.Function):
    """Of a call that has run already."""

    @staticmethod
    def forward(ctx: Context, done: tuple[Run, Names, Result], *values: object) -> tuple[Tensor, ...]:
        run, names, (signature, extents, outputs) = done
        key = names, ctx.needs_input_grad
        if (entry := signature.memo.get(key)) is None:
            entry = signature.memo[key] = least_entry(run, signature, names, ctx.needs_input_grad[1:])
        record(ctx, entry, extents, (*values, *outputs))
        return tuple(outputs[: signature.shown])

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *play_back(ctx, ctx.needs_input_grad[1:], grads)


recorded = direct_apply(Recorded)


class Transformation:
    """A call for `Transformed`, which is opaque to `torch.func`, as a tuple would not be."""

    def __init__(self, dispatch: Callable[[Arguments], Any], run: Run, call: Call, arguments: Arguments) -> None:
        self.dispatch, self.run, self.call = dispatch, run, call
        self.names = tuple(name for name, value in arguments.items() if isinstance(value, Tensor))
        self.numbers = {name: value for name, value in arguments.items() if name not in self.names}

    def arguments(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        return dict(zip(self.names, tensors, strict=True)) | self.numbers


class Transformed(torch.autograd.Function):
    """For `torch.func` and forward mode, where a custom op alone would fail or drop a tangent."""

    generate_vmap_rule = True

    @staticmethod
    def forward(it: Transformation, *tensors: Tensor) -> tuple[Tensor, ...]:
        earlier = in_function.set(True)
        try:
            return tuple(it.dispatch(it.arguments(tensors)))
        finally:
            in_function.reset(earlier)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.it, *tensors = inputs
        it, signature = ctx.it, ctx.it.call.signature
        read = {name for step in signature.steps for name in step.inputs.values()}
        kept = *it.names, *(name for name in signature.output_names if name in read)
        entry = entry_for(it.run, signature, (*it.names, *it.numbers), kept)
        everything = *tensors, *it.numbers.values(), *output
        record(ctx, entry, it.call.extents, everything)
        ctx.save_for_forward(*entry.pick_kept(everything))  # vmap needs the same tensors for both

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *play_back(ctx, ctx.needs_input_grad[1:], grads)

    @staticmethod
    def jvp(ctx: Context, _: None, *moves: Tensor | None) -> tuple[Tensor, ...]:
        it = ctx.it
        given = {name: move for name, move in zip(it.names, moves, strict=True) if move is not None}
        return tuple(tangents(it.call, it.arguments(ctx.saved_tensors[: len(it.names)]), given, it.run))
