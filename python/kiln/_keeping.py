"""Keeps what PyTorch's tracers and transforms make out of caches that outlive them."""

from copy import copy
from typing import TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._guards import active_fake_mode

T = TypeVar("T")


def keeper(owner: T) -> T:
    """Whose caches to fill. A trace, whose tensors have no data, fills those of a stand-in that ends with it.

    Dynamo needs none, since it stores the real tensors once its graph has run.
    """
    trace = None if torch.compiler.is_dynamo_compiling() else active_fake_mode()
    if trace is None:
        return owner
    stand_ins: dict[T, T] = vars(trace).setdefault("kiln_stand_ins", {})
    if owner not in stand_ins:
        stand_ins[owner] = copy(owner)
        vars(stand_ins[owner]).update({name: dict(x) for name, x in vars(owner).items() if isinstance(x, dict)})
    return stand_ins[owner]


def bare(indices: Tensor) -> Tensor:
    """Without the wrappers of `torch.func`, which cannot be copied or saved. Integers have no derivative to lose."""
    while not torch.compiler.is_dynamo_compiling() and _functorch.is_gradtrackingtensor(indices):
        indices = _functorch.get_unwrapped(indices)
    return indices
