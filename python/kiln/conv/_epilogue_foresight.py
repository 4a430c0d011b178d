"""An epilogue is known only as its layer runs. The model's layers of as many taps are then taken to have it too."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kiln._outlines import setting
from kiln._pytorch import own_parameter
from kiln.conv._foresight import Foreseen, announce, dtype_text, present, sizes
from kiln.conv._products import is_tiled, wants_schedule

OPERAND = re.compile(r"[a-z]\d")  # as a Recipe names them


def operand_type(operand: Tensor | float, columns: int) -> str:
    """Of an epilogue's scalar, its column of coordinates, or its vector or matrix in a layer of so many columns."""
    if not isinstance(operand, Tensor):
        return "real"
    shape = "M," * (operand.dim() - 1) + str(columns if operand.is_floating_point() else 1)
    return f"{dtype_text(operand.dtype)}[{shape}]"


def with_weight(problem: str, arguments: dict[str, Any], weight: Tensor, groups: int) -> str:
    """A folded product's problem, had it another weight of [Co,V,Ci]."""
    columns, features = len(weight), arguments["input"]
    tensors = {name: arguments.get(name) is not None for name in ("bias", "repeats", "out_coords")}
    schedule = "neighbor" in arguments and wants_schedule(weight, groups, False)
    problem += f" {sizes(len(features), weight, groups)}"
    problem += f" dtype={dtype_text(features.dtype)} {present(schedule=schedule, **tensors)}"
    if "epilogue" not in arguments:
        return problem
    operands = (f"{name}:{operand_type(x, columns)}" for name, x in arguments.items() if OPERAND.fullmatch(name))
    return f"{problem}{setting('epilogue', arguments['epilogue'])} inputs={','.join(operands)}"


class EpilogueForesight:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.seen: set[tuple[object, ...]] = set()

    def meet(self, problem: str, arguments: dict[str, Any]) -> None:
        own = arguments["weight"]
        absent = arguments.get("bias") is None, arguments["repeats"] is None
        kind = problem, arguments.get("epilogue"), own.shape[1], own.dtype, own.device, absent
        if kind not in self.seen:
            self.seen.add(kind)
            alike = (with_weight(problem, arguments, *each) for each in self.weights(own.shape[1]))
            announce(own.device, dict.fromkeys(alike))

    def weights(self, taps: int) -> Iterator[tuple[Tensor, int]]:
        """Each with its layer's groups."""
        for layer in self.model.modules():
            weight, groups = own_parameter(layer, "weight"), getattr(layer, "groups", 0)
            if isinstance(layer, Foreseen) and groups and weight is not None and not is_lazy(weight):
                weight = weight.flatten(1, -2)
                if weight.shape[1] == taps and is_tiled(weight, groups):
                    yield weight, groups
