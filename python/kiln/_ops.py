"""What the PyTorch families share: declaring a custom op, and launching from within one."""

from collections.abc import Callable, Collection, Mapping
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch._subclasses import FakeTensor

from kiln._contexts import contexts
from kiln._derivatives import may_drop_tangents
from kiln._errors import expect
from kiln._frameworks import require_exchange_api
from kiln._native import run

require_exchange_api()

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", Tensor, Tensor | None)


def custom_op(
    name: str, mutates: tuple[str, ...] = (), *, only_checks: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes `torch.ops.kiln.NAME` of a function that allocates its outputs and calls `launch`.

    The same function traces shapes, since `launch` does nothing for tensors without data. One that `only_checks` has
    no outputs, and a compiler must keep it all the same.
    """

    def declare(body: Callable[P, R]) -> Callable[P, R]:
        op = torch.library.custom_op(f"kiln::{name}", body, mutates_args=mutates)
        op.register_fake(body)
        if only_checks:
            op.register_effect(EffectType.ORDERED)
        return cast(Callable[P, R], getattr(torch.ops.kiln, name).default)

    return declare


def expect_tensors(required: Mapping[str, Tensor], **optional: Tensor | None) -> None:
    """Python looks into operands before the library does, and PyTorch lets None pass for any tensor."""
    for name, operand in required.items():
        expect(name, operand, Tensor)
    for name, given in optional.items():
        if given is not None:
            expect(name, given, Tensor)


def as_int32(indices: T) -> T:
    """An int64 beyond the range of int32 becomes its nearest end, so that a bad index cannot wrap into a good one."""
    if indices is None or indices.dtype != torch.int64:
        return indices
    return indices.clamp(-(2**31), 2**31 - 1).int()


def is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def readable(tensor: Tensor, strided: bool) -> Tensor:
    """The tensor itself if a kernel can read it, or else a packed copy."""
    if tensor.is_contiguous() or (strided and tensor.stride(-1) == 1 and 0 not in tensor.stride()):
        return tensor
    return tensor.contiguous()


def launch(
    problem: str,
    inputs: Mapping[str, Tensor | float | None],
    outputs: Mapping[str, Tensor | None],
    strided: Collection[str] = (),
) -> None:
    """`strided` names the inputs whose outer strides are free."""
    if any(tensor is not None and is_traced(tensor) for tensor in outputs.values()):
        return
    if may_drop_tangents() and any(isinstance(x, Tensor) and x.is_floating_point() for x in inputs.values()):
        raise NotImplementedError(f"{problem.partition(' ')[0]} has no forward-mode derivative here")
    ready = {name: readable(x, name in strided) if isinstance(x, Tensor) else x for name, x in inputs.items()}
    if torch.are_deterministic_algorithms_enabled() and "deterministic=" not in problem and contexts.options.swaps():
        problem += " deterministic=true"
    run(contexts, None, problem, None, {**ready, **outputs})


def precision() -> str:
    """The setting that makes f32 products follow `torch.set_float32_matmul_precision`."""
    return "tf32=true" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32=false"


def packed_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def under_autocast(tensor: Tensor) -> bool:
    return torch._C._is_any_autocast_enabled() and not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast(tensor: T) -> T:
    """An operand of a matrix product, as autocast would have it."""
    if tensor is None or not under_autocast(tensor):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if eligible else tensor
