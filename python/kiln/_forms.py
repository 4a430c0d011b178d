"""Running a call on PyTorch's real tensors, with no dispatcher and no autograd.

A *form* tells the extension how to know the calls of one signature, and what to do with each argument. So a warm call
is one native call, which formats no problem. native/apply.c reads the forms.
"""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kiln import _native
from kiln._calls import DTYPES
from kiln._contexts import Memo, contexts
from kiln._errors import InputError
from kiln._outlines import Names, is_text, outline_of, with_texts
from kiln._pytorch import is_deterministic, matmul_precision
from kiln._signatures import MOST_SHAPES, Arguments, Extents, Signature, bind, number_kind

Values = tuple[Any, ...]
Result = tuple[Signature, Extents, list[Tensor]]

MAX_RANK, SCALAR_RANK = 8, -1
NUMBER_DTYPES = {bool: "bool", int: "int64", float: "float64"}


class Use(IntEnum):
    SETTING = 0  # it has one value
    SIZE = 1  # it is an extent
    SCALAR = 2
    HINT = 3  # a tensor that the op does not take
    PACKED = 4
    STRIDED = 5
    BROADCAST = 6  # its outer strides may also be 0
    WRITTEN = 7


class Form(NamedTuple):
    names: Names
    formals: bytes
    settings: Values
    problem: str
    outputs: Names
    allocate: Callable[[Tensor, Extents], Result]


# By an op's name: what its family does around each run, given the problem and the arguments, out of any mode's sight.
before: dict[str, Callable[[str, Names, Values], Values]] = {}
after: dict[str, Callable[[str, Names, Values, list[Tensor]], None]] = {}

known: Memo[list[Form]] = contexts.memo()


def allocator(signature: Signature) -> Callable[[Tensor, Extents], Result]:
    dtypes = [getattr(torch, slot.dtype) for slot in signature.outputs]
    outputs = list(zip(signature.shapes, dtypes, strict=True))

    def allocate(like: Tensor, extents: Extents) -> Result:
        made = []
        for shape, dtype in outputs:
            made.append(like.new_empty(*shape(extents) or [()], dtype=dtype))  # twice as fast as with a list
        return signature, extents, made

    def allocate_tables(like: Tensor, extents: Extents) -> Result:
        """What an evaluation made may serve for training later."""
        if not torch.is_inference_mode_enabled():
            return allocate(like, extents)
        with torch.inference_mode(False):
            return allocate(like, extents)

    return allocate if any(dtype.is_floating_point for dtype in dtypes) else allocate_tables


def formal(signature: Signature, name: str, value: object) -> tuple[Use, bytes]:
    dtype, rank = "", SCALAR_RANK
    if isinstance(value, Tensor) and (slot := signature.inputs.get(name)):
        read = Use.BROADCAST if slot.broadcast else Use.STRIDED if slot.strided else Use.PACKED
        use = read if slot.role == "in" else Use.WRITTEN
        dtype, rank = slot.dtype, len(slot.shape)
    elif isinstance(value, Tensor):
        use = Use.HINT
    elif value is None or is_text(value) or name not in signature.sizes + signature.scalars:
        use = Use.SETTING
    else:
        use, dtype = Use.SIZE if name in signature.sizes else Use.SCALAR, NUMBER_DTYPES[number_kind(value)]
    shape = signature.axes[name] if use == Use.SIZE or use >= Use.PACKED else ()
    axes = [axis if isinstance(axis, int) else -1 - signature.labels.index(axis) for axis in shape]
    return use, struct.pack(f"{3 + MAX_RANK}q", use, DTYPES.index(dtype), rank, *axes, *[0] * (MAX_RANK - len(axes)))


def ambient(problem: str, arguments: Arguments) -> str:
    """With the settings that PyTorch's flags stand for."""
    outline = outline_of(problem)
    unset = [name for name in outline.unset if name not in arguments]
    if "tf32" in unset and matmul_precision() == "tf32":
        problem += " tf32=true"
    if "deterministic" in unset and is_deterministic() and (contexts.options.swaps() or not outline.repeatable):
        problem += " deterministic=true"
    return problem


def make_form(problem: str, names: Names, values: Values, saves: bool) -> Form:
    problem, arguments = with_texts(problem, zip(names, values, strict=True))
    signature = bind(ambient(problem, arguments), arguments, saves=saves).signature
    for name in signature.written:
        if name not in outline_of(problem).writable:
            raise InputError(f"the expression swaps into {name}, which only kiln.run allows")
    uses, formals = zip(*(formal(signature, *argument) for argument in zip(names, values, strict=True)), strict=True)
    settings = tuple(value if use == Use.SETTING else None for use, value in zip(uses, values, strict=True))
    return Form(names, b"".join(formals), settings, signature.problem, signature.output_names, allocator(signature))


def forms_of(problem: str, saves: bool, multiplies: bool) -> list[Form]:
    """It `multiplies` if it may take tf32."""
    key = problem, saves, multiplies and matmul_precision(), is_deterministic()
    return known.get(key) or known.remember(key, [])


def learn_and_run(problem: str, names: Names, values: Values, saves: bool) -> Result:
    """For tensors that need no dispatcher, and numbers that are Python's own."""
    forms = forms_of(problem, saves, "tf32" in outline_of(problem).unset)
    result: Result | None = _native.apply(contexts, forms, names, values, True)
    if result is None:
        form = make_form(problem, names, values, saves)
        forms[:] = *forms[1 - MOST_SHAPES :], form
        result = _native.apply(contexts, [form], names, values, True)
    assert result is not None
    return result
