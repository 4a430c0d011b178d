"""Which voxels a sparse convolution joins. Layers that have the same geometry share these."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from kiln._errors import InputError, expect
from kiln._keeping import bare, keeper
from kiln._ops import custom_op, expect_tensors, launch

Size = int | Sequence[int]
Triple = tuple[int, int, int]


def triple(name: str, size: Size) -> Triple:
    if not isinstance(size, Sequence):
        return size, size, size
    if len(size) != 3:
        raise InputError(f"{name} is {size}; expected one number or three")
    return size[0], size[1], size[2]


def text(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def lasting(like: Tensor, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """A map that an evaluation made may serve for training later."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=like.device)


@custom_op("conv_neighbors")
def _neighbors(
    coords: Tensor, out_coords: Tensor | None, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    rows = (coords if out_coords is None else out_coords).shape[:1]
    neighbor = lasting(coords, *rows, max(prod(kernel), 0))
    problem = f"conv.neighbors kernel={text(kernel)} stride={text(stride)} dilation={text(dilation)}"
    launch(problem, {"coords": coords, "out_coords": out_coords}, {"neighbor": neighbor})
    return neighbor


@custom_op("conv_downsample")
def _downsample(coords: Tensor, stride: Sequence[int]) -> tuple[Tensor, Tensor]:
    out_coords, count = (coords.new_empty(shape, dtype=torch.int32) for shape in ((*coords.shape[:1], 4), (1,)))
    launch(f"conv.downsample stride={text(stride)}", {"coords": coords}, {"out_coords": out_coords, "count": count})
    return out_coords, count


@custom_op("conv_transpose_map")
def _transpose(neighbor: Tensor, inputs: int) -> Tensor:
    transposed = lasting(neighbor, inputs, neighbor.shape[1])
    launch("conv.transpose_map", {"neighbor": neighbor}, {"transposed": transposed})
    return transposed


@custom_op("conv_schedule")
def _schedule(neighbor: Tensor) -> Tensor:
    rows, taps = neighbor.shape
    granule = 256 + 769 * taps + 4 * ((taps + 31) // 32)  # as in `kiln ops conv.schedule`, for rows that are symbolic
    schedule = lasting(neighbor, 4 * ((rows + 255) // 256 * granule + taps + 64), dtype=torch.uint8)
    launch("conv.schedule", {"neighbor": neighbor}, {"schedule": schedule})
    return schedule


def neighbors(
    coords: Tensor, out_coords: Tensor | None = None, kernel_size: Size = 3, stride: Size = 1, dilation: Size = 1
) -> Tensor:
    """[M,V]: the row of `coords` under each tap of each output, or -1."""
    expect_tensors({"coords": coords}, out_coords=out_coords)
    geometry = triple("kernel_size", kernel_size), triple("stride", stride), triple("dilation", dilation)
    return _neighbors(coords, out_coords, *geometry)


def downsample(coords: Tensor, stride: Size = 2) -> tuple[Tensor, Tensor]:
    """The distinct coarse voxels, padded to as many rows as `coords`, and their count."""
    expect("coords", coords, Tensor)
    return _downsample(coords, triple("stride", stride))


class Table(NamedTuple):
    neighbor: Tensor
    schedule: Tensor


def transposed_table(neighbor: Tensor, inputs: int) -> Table:
    transposed = _transpose(neighbor, inputs)
    torch._assert_async(
        (transposed >= 0).sum() == (neighbor >= 0).sum(), "two rows of a map have one input under one tap"
    )
    return Table(bare(transposed), bare(_schedule(transposed)))


class Map:
    """A table of neighbours with its schedule, and once a gradient or a transposed layer needs it, its transpose.

    `inputs` is the number of rows that it reads. A `submanifold` one is its own transpose, with the taps reversed.
    """

    def __init__(self, neighbor: Tensor, inputs: int, *, submanifold: bool = False) -> None:
        expect("neighbor", neighbor, Tensor)
        if neighbor.dim() != 2:
            raise InputError(f"neighbor has rank {neighbor.dim()}; expected [M,V]")
        self.neighbor, self.inputs, self.submanifold = bare(neighbor), inputs, submanifold
        self._schedule = bare(_schedule(neighbor))
        self._transposed: Table | None = None

    def _table(self, transposed: bool) -> Table:
        if not transposed:
            return Table(self.neighbor, self._schedule)
        kept = keeper(self)
        if kept._transposed is None:
            kept._transposed = transposed_table(self.neighbor, self.inputs)
        return kept._transposed


def table_for(input: Tensor, map: Map, transposed: bool) -> Table:
    """A kernel would take a row that the input lacks for a missing neighbour."""
    expect("input", input, Tensor)
    expect("map", map, Map)
    rows = map.neighbor.shape[0] if transposed else map.inputs
    if input.dim() == 2 and input.shape[0] != rows:
        raise InputError(f"input has {input.shape[0]} rows, but the map reads {rows}")
    return map._table(transposed)


class Voxels:
    """Distinct int32 rows of (batch, x, y, z) or (x, y, z), and the maps and coarser levels made from them so far.

    With `padded`, a coarser level keeps as many rows as this one, of which the last are padding. Then nothing waits
    for the GPU, and a frame can be captured in a graph.
    """

    def __init__(self, coords: Tensor, *, padded: bool = False) -> None:
        self.coords, self.padded = coords, padded
        self._coarser: dict[Triple, Voxels] = {}
        self._maps: dict[tuple[Triple, Triple | None, Triple], Map] = {}

    def coarser(self, stride: Size = 2) -> "Voxels":
        stride, levels = triple("stride", stride), keeper(self)._coarser
        if stride not in levels:
            coords, count = downsample(self.coords, stride)
            if not self.padded:
                coords = coords.narrow(0, 0, cast(int, count.item()))  # int() would pin a symbolic count
            levels[stride] = Voxels(bare(coords), padded=self.padded)
        return levels[stride]

    def submanifold_map(self, kernel_size: Size = 3, *, dilation: Size = 1) -> Map:
        """From these voxels to themselves."""
        key = kernel, _, spacing = triple("kernel_size", kernel_size), None, triple("dilation", dilation)
        if prod(kernel) % 2 == 0:
            raise InputError(f"kernel_size is {kernel}; a submanifold convolution needs odd ones")
        maps = keeper(self)._maps
        if key not in maps:
            neighbor = neighbors(self.coords, None, kernel, 1, spacing)
            own, rows = neighbor[:, neighbor.shape[1] // 2], neighbor.shape[0]
            torch._assert_async(((own < 0) | (own == torch.arange(rows, device=own.device))).all(), "a voxel repeats")
            maps[key] = Map(neighbor, rows, submanifold=True)
        return maps[key]

    def strided_map(self, kernel_size: Size = 2, stride: Size = 2, *, dilation: Size = 1) -> Map:
        """From these voxels to `coarser(stride)`."""
        key = triple("kernel_size", kernel_size), triple("stride", stride), triple("dilation", dilation)
        maps = keeper(self)._maps
        if key not in maps:
            maps[key] = Map(neighbors(self.coords, self.coarser(stride).coords, *key), self.coords.shape[0])
        return maps[key]
