"""conv.forward, through a map or with none."""

import torch
from torch import Tensor

from kiln._errors import as_int, expect
from kiln._pytorch import past_default_device
from kiln._torch_op import TorchOp, autocast_dtype
from kiln.conv._epilogues import defer, is_folding
from kiln.conv._maps import Map, Passage, Route, check_rows, needs_gradient, passage_of
from kiln.conv._voxels import Voxels

_forward, _pointwise = TorchOp("conv.forward"), TorchOp("conv.forward pointwise=true")
_mixed, _mixed_pointwise = (TorchOp(f"{op.problem} master_weights=true") for op in (_forward, _pointwise))

OPERANDS = "input", "weight", "bias", "out_coords", "groups"
MAPPED, POINTWISE = (*OPERANDS, *Route._fields), (*OPERANDS, "repeats")
HINTS = 4  # at the end of a route

LEAST_TILE = 16  # channels. Narrower groups take no tensor cores
MANY_WEIGHTS = 128 * 128  # of a tap


def setting(groups: int) -> str | None:
    """As text, since beside an epilogue a number would be one of its scalars."""
    return None if groups == 1 else str(as_int("groups", groups))


def is_tiled(weight: Tensor, groups: int) -> bool:
    return groups == 1 or (weight.shape[-1] % LEAST_TILE == 0 and weight.shape[0] % (groups * LEAST_TILE) == 0)


def is_master(weight: Tensor) -> bool:
    """Whether autocast would round it. The products do that as they pack it, which saves two casts."""
    return autocast_dtype(weight) is not None and weight.dtype == torch.float32


def wants_schedule(weight: Tensor, groups: int, trains: bool) -> bool:
    """Whether one saves more than it takes to build, for a weight of [Co,V,Ci].

    With few channels, several taps share a tile and none can be skipped. A small window's serves few layers.
    """
    columns, taps, depth = weight.shape
    return depth >= LEAST_TILE and (trains or taps > 8 or columns * depth >= MANY_WEIGHTS) and is_tiled(weight, groups)


def through(passage: Passage, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    check_rows(input, passage.rows)
    padding = None if bias is None else passage.out_padding
    values = input, weight, bias, padding, setting(groups), *passage.route
    if is_folding() and is_tiled(weight, groups):
        return defer(_forward, dict(zip(MAPPED[:-HINTS], values, strict=False)), passage.route.neighbor.shape[0])
    return (_mixed if is_master(weight) else _forward).apply(MAPPED, values)[0]


def pointwise(voxels: Voxels | None, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """With no voxels, each row stands alone."""
    repeats = padding = None
    if voxels is not None:
        _, coords, repeats, padding = voxels._checked_rows()
        check_rows(input, coords.shape[0])
    values = input, weight, bias, padding, setting(groups), repeats
    if is_folding() and is_tiled(weight, groups):
        return defer(_pointwise, dict(zip(POINTWISE, values, strict=True)), input.shape[0])
    return (_mixed_pointwise if is_master(weight) else _pointwise).apply(POINTWISE, values)[0]


@past_default_device
def convolve(
    input: Tensor, weight: Tensor, map: Map, bias: Tensor | None = None, *, transposed: bool = False, groups: int = 1
) -> Tensor:
    """`input` [N,Ci] and `weight` [Co,V,Ci/groups] give [M,Co]. `transposed` goes through the map backwards."""
    for_gradient = needs_gradient(input)
    expect("weight", weight, Tensor)
    return through(passage_of(map, transposed, for_gradient, is_tiled(weight, groups)), input, weight, bias, groups)
