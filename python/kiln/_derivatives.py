"""Gives custom ops their derivatives, and makes sure that one which is lacking is an error.

A custom op alone would drop a forward-mode tangent in silence, and does not work under `torch.func`. In those cases it
goes through an `autograd.Function`, which is slower to call, and which `torch.compile` cannot trace.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

P = ParamSpec("P")
R = TypeVar("R")
Context = Any  # autograd's, which takes any attribute
Gradients = tuple[Tensor | None, ...]

in_function = ContextVar("in_function", default=False)  # an `autograd.Function` is taking care of tangents


def _refusal(why: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(why)

    return refuse


def _transformable(op: Callable[P, R], **methods: Callable[..., object]) -> Callable[P, R]:
    """`methods` are those of an `autograd.Function`, and include `backward`."""

    def forward(*args: P.args, **keywords: P.kwargs) -> object:
        earlier = in_function.set(True)
        try:
            results = op(*args, **keywords)
        finally:
            in_function.reset(earlier)
        return tuple(results) if isinstance(results, list) else results

    usual: dict[str, Any] = {"forward": forward, "setup_context": lambda ctx, inputs, output: None}
    usual["jvp"] = _refusal(f"{op} has no forward-mode derivative")
    usual["vmap"] = _refusal(f"{op} does not work under vmap; use a loop, or the op's own batch")
    function: Any = type("Kiln", (torch.autograd.Function,), {k: staticmethod(f) for k, f in (usual | methods).items()})

    def call(*args: P.args, **keywords: P.kwargs) -> R:
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return cast(R, function.apply(*args))
        return op(*args, **keywords)

    return call


def differentiable(
    op: Callable[P, R],
    save: Callable[[Context, tuple[Any, ...], R], None],
    gradients: Callable[..., Gradients],
    tangent: Callable[..., Tensor] | None = None,
) -> Callable[P, R]:
    """`gradients` returns those of the op's first inputs. What it or `tangent` is given is None where it is zero."""

    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: R) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def backward(ctx: Context, *given: Tensor | None) -> Gradients:
        found = gradients(ctx, *given) if any(grad is not None for grad in given) else ()
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    torch.library.register_autograd(cast(Any, op), backward, setup_context=setup_context)
    return _transformable(op, setup_context=setup_context, backward=backward, **{"jvp": tangent} if tangent else {})


def gradient(op: Callable[P, R]) -> Callable[P, R]:
    """Marks the op of a gradient, which has none of its own."""
    refuse = _refusal(f"{op} has no gradient, so there is no second derivative")
    torch.library.register_autograd(cast(Any, op), refuse)
    return _transformable(op, backward=refuse)


def forward_only(op: Callable[P, R]) -> Callable[P, R]:
    refuse = _refusal(f"{op} has no gradient; detach its inputs, or call it under torch.no_grad()")
    torch.library.register_autograd(cast(Any, op), refuse)
    return op


def may_drop_tangents() -> bool:
    """From within an op, which cannot see whether it has any."""
    return forward_ad._current_level >= 0 and not in_function.get()
