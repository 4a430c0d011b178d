"""From points to voxels."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from kiln._caches import unseen
from kiln._errors import InputError, as_float, expect
from kiln._pytorch import past_default_device
from kiln._torch_op import TorchOp
from kiln.conv._geometry import Sizes
from kiln.conv._tables import INDEX_DTYPES, narrow
from kiln.conv._voxels import Voxels, capacities_of, counted, distinct

voxelize_op = TorchOp("conv.voxelize")

Reals = float | Sequence[float]


class Voxelized(NamedTuple):
    """What `voxelize` gives. `sizes` counts the points that each voxel keeps. `point_voxel` has their rows, or -1."""

    features: Tensor  # [M,F], or with `keep` [M,keep,F]
    voxels: Voxels
    sizes: Tensor
    point_voxel: Tensor
    dropped: Tensor  # the number of points that have none


def reals(name: str, given: Reals, count: int) -> list[float]:
    values = [as_float(name, x) for x in (given if isinstance(given, Iterable) else [given] * count)]
    if len(values) != count:
        raise InputError(f"{name} has {len(values)} numbers; expected {count}")
    return values


def grid_of(size: Reals, bounds: Sequence[float] | None) -> tuple[dict[str, float], int, Sizes | None]:
    """The scalars of conv.voxelize, its number of axes, and the cells on each."""
    size = size.tolist() if hasattr(size, "tolist") else size
    ndim = len(size) if isinstance(size, Sequence) else 2 if bounds is not None and len(bounds) == 4 else 3
    steps = reals("size", size, ndim)
    if ndim not in (2, 3) or not all(0 < step < math.inf for step in steps):
        raise InputError(f"size is {size}; expected two or three positive numbers, or one for all axes")
    scalars = {f"size_{axis}": step for axis, step in zip("xyz", steps, strict=False)}
    if bounds is None:
        return scalars, ndim, None
    ends, shape = reals("bounds", bounds, 2 * ndim), []
    for axis, step, low, high in zip("xyz", steps, ends, ends[ndim:], strict=False):
        if not 0.5 <= (high - low) / step < 2**31:
            raise InputError(f"bounds go from {low} to {high} along {axis}; expected 1 to 2^31 voxels of size {step}")
        shape.append(math.floor((high - low) / step + 0.5 + 1e-9))
        scalars |= {f"min_{axis}": low, f"max_{axis}": low + shape[-1] * step}
    return scalars, ndim, tuple(shape)


@past_default_device
def voxelize(
    points: Tensor,
    size: Reals,
    bounds: Sequence[float] | None = None,
    *,
    batch: Tensor | None = None,
    keep: int = 0,
    capacities: Sequence[int] | None = None,
) -> Voxelized:
    """The voxels of `points` [N,F], whose positions come first, with the mean of each or its first `keep` points.

    `bounds` has the least x, y and z, and then the greatest. `batch` [N] has each point's. With `capacities` the voxels
    are padded, and the first of those is theirs.
    """
    expect("points", points, Tensor)
    (scalars, ndim, shape), capacities = grid_of(size, bounds), capacities_of(capacities)
    if batch is not None:
        expect("batch", batch, Tensor)
        if batch.dtype not in INDEX_DTYPES or batch.dim() != 1:
            raise InputError(f"batch is {batch.dtype} of rank {batch.dim()}; expected an integer for each point")
        batch = narrow("batch", batch[None])[0]
    capacity = capacities[0] if capacities else points.shape[0]
    features, coords, count, sizes, point_voxel, dropped, _ = voxelize_op(
        points, batch, M=capacity, keep=keep, axes=ndim, **scalars
    )
    if not capacities:
        rows = counted(count)
        coords = coords.narrow(0, 0, rows)
        features, sizes = (x.narrow(0, 0, rows).clone() for x in (features, sizes))  # a view would keep all rows
    # The copy counts its edits, even in inference mode.
    voxels, _ = distinct(unseen(coords.clone), bool(capacities), shape, ndim, capacities[1:])
    return Voxelized(features, voxels, sizes, point_voxel, dropped[0])
