"""Folds what follows a convolution into its epilogue, in a model that is not rewritten.

While a folded model runs, its calls of PyTorch's are watched. A norm, a sum or an activation of a deferred convolution
only lengthens its epilogue. Any other call launches all that is deferred, since it might write to an operand.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn import functional

from kiln._caches import is_tracing
from kiln._errors import expect
from kiln._pytorch import OwnMode, map_only
from kiln.conv._epilogue_foresight import EpilogueForesight
from kiln.conv._epilogues import Deferred, Run, activated, added, current_run, normalized, settled


def sum_rule(in_place: bool) -> Callable[..., Tensor | None]:
    return lambda *terms, **options: added(terms[0], terms[1], in_place) if len(terms) == 2 and not options else None


RULES: dict[object, Callable[..., Tensor | None]] = {
    functional.batch_norm: normalized,
    functional.relu: lambda input, inplace=False: activated(input, "relu", inplace),
    functional.silu: lambda input, inplace=False: activated(input, "silu", inplace),
    functional.gelu: lambda input, **how: activated(input, "gelu") if how in ({}, {"approximate": "none"}) else None,
    functional.leaky_relu: lambda input, negative_slope, inplace: activated(
        input, "leaky_relu", inplace, negative_slope
    ),
    **dict.fromkeys((torch.relu, Tensor.relu), lambda input: activated(input, "relu")),
    **dict.fromkeys((torch.relu_, Tensor.relu_), lambda input: activated(input, "relu", True)),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__), sum_rule(False)),
    **dict.fromkeys((Tensor.add_, Tensor.__iadd__), sum_rule(True)),
}


# These look at a tensor, or make a view of it. A write through that is another call.
LOOKS = {"__get__", "__getitem__", "__len__", "dim", "size", "numel", "stride", "is_contiguous", "is_floating_point"}


class Watch(OwnMode):
    """Keeps the order of a model's calls. A write through `.data` raises no version, so all calls are seen here."""

    def __init__(self) -> None:
        self.made: list[ref[Deferred]] = []

    def settle(self) -> None:
        for reference in self.made:
            settled(reference())
        self.made.clear()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:  # noqa: ANN401
        if self.made and getattr(func, "__name__", None) not in LOOKS:
            rule = RULES.get(func)
            if rule is not None and (folded := rule(*args, **kwargs or {})) is not None:
                return folded
            self.settle()
        return func(*args, **kwargs or {})


class Folded(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self._foresight = model, EpilogueForesight(model)
        self.eval()

    def forward(self, *args: object, **keywords: object) -> Any:  # noqa: ANN401
        if is_tracing():  # a compiler does its own fusing
            with torch.no_grad():
                return self.model(*args, **keywords)
        watch = Watch()
        outer = current_run.set(Run(watch.made, self._foresight.meet))
        try:
            with torch.inference_mode(False), torch.no_grad():
                with watch:
                    results = self.model(*args, **keywords)
                watch.settle()  # so that all the work is in this stream, and in any graph
        finally:
            current_run.reset(outer)
        return map_only(Deferred, settled, results)


def fold(model: nn.Module) -> nn.Module:
    """The model in eval mode, with no gradients, and with its norms, skips and activations as epilogues."""
    expect("model", model, nn.Module)
    return Folded(model)
