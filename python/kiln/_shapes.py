"""The outputs of a call whose shapes only Kiln can tell, for sizes that may be symbolic."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from kiln._calls import Operand, describe
from kiln._contexts import Options, contexts
from kiln._errors import InputError

Description = Mapping[str, Operand]
Extents = dict[str | None, int]

UNKNOWN_SIZE = 1009  # stands for one that depends on data; a prime is unlikely to equal another by chance


@lru_cache(1024)
def known(options: Options, problem: str, kinds: tuple[tuple[str, object], ...]) -> deque[Description]:
    """A description takes milliseconds to make, and serves all values of its dynamic dimensions."""
    return deque(maxlen=64)


def example(size: int | torch.SymInt) -> int:
    hint = size if isinstance(size, int) else size.node.hint
    return UNKNOWN_SIZE if hint is None else int(hint)


def extents(description: Description, shapes: Mapping[str, tuple[int, ...]]) -> Extents | None:
    """The inputs' dynamic extents by name, if the shapes suit the description."""
    found: Extents = {}
    for name, shape in shapes.items():
        operand = description[name]
        if len(shape) != len(operand.shape):
            return None
        for size, described, label in zip(shape, operand.shape, operand.dynamic, strict=True):
            if size != (found.setdefault(label, size) if label else described):
                return None
    return found


def pin_derived(description: Description) -> Description:
    """Leaves extents dynamic only if every output's is also an input's, and not some function of one."""
    shown = {label for operand in description.values() if operand.role == "in" for label in operand.dynamic}
    if all(label in shown for operand in description.values() for label in operand.dynamic if label):
        return description
    return {name: replace(operand, dynamic=(None,) * len(operand.shape)) for name, operand in description.items()}


def find(problem: str, inputs: Mapping[str, Tensor | float]) -> Description:
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    shapes = {name: tuple(map(example, x.shape)) for name, x in tensors.items()}
    kinds = tuple((name, x.dtype if isinstance(x, Tensor) else None) for name, x in inputs.items())
    descriptions = known(contexts.options, problem, kinds)
    for description in tuple(descriptions):
        if extents(description, shapes) is not None:
            return description
    examples = {name: Operand(str(tensors[name].dtype), shapes[name]) if name in tensors else 0 for name in inputs}
    description = pin_derived(describe(problem, **examples))
    for name, operand in description.items():
        if operand.role == "inout":
            raise InputError(f"the expression swaps into {name}, which only kiln.run allows")
    descriptions.appendleft(description)
    return description


def new_outputs(problem: str, inputs: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
    description = find(problem, inputs)
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    found = extents(description, {name: x.shape for name, x in tensors.items()})  # which guards symbolic sizes
    assert found is not None
    return {
        name: next(iter(tensors.values())).new_empty(
            [found[label] if label else size for size, label in zip(operand.shape, operand.dynamic, strict=True)],
            dtype=getattr(torch, operand.dtype),
        )
        for name, operand in description.items()
        if operand.role == "out"
    }
