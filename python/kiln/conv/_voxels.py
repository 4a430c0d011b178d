"""A set of voxels, with the maps and the other levels that layers have made of it."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true

from kiln._caches import Cache, Watch, can_read, is_tracing, unseen
from kiln._errors import InputError, as_int, expect
from kiln._families import Size, size, sizes
from kiln._pytorch import assume, bare, past_default_device, version
from kiln.conv._geometry import Geometry, Sizes, geometry_of, lifted
from kiln.conv._maps import Map, OwnMap, Passage, passage_of
from kiln.conv._rows import Rows, check_on_device, packed_copy, survey
from kiln.conv._tables import find_cells, find_sites, neighbor_table


class Shortcut(NamedTuple):
    """What a layer has found on some voxels. It holds until one of three tensors is replaced or written."""

    passage: Passage
    map: Map
    outputs: "Voxels | None"  # of the map, unless they are its inputs
    tensors: tuple[Tensor, ...]
    versions: tuple[tuple[int, int] | None, ...]


def counted(count: Tensor) -> int:
    """Waits for it."""
    rows = cast(int, count.item())  # int() would pin a symbolic count
    if torch.compiler.is_compiling() and guard_or_true(rows >= 2):
        assume(rows >= 2)  # or BatchNorm could not be traced
    return rows


def capacities_of(given: Sequence[int] | None) -> tuple[int, ...]:
    if given is not None and not isinstance(given, Iterable):
        raise InputError(f"capacities is {given}; expected a list, with the rows of each level")
    return () if given is None else tuple([size("a capacity", rows) for rows in given])


class Voxels:
    """Integer rows of (batch, x, y, z) or (x, y, z). With `ndim=2`, or a `shape` of two, they are (batch, x, y).

    `shape` bounds the sites that regular and generative layers reach. With `padded`, a row with a negative batch is
    padding, and each level has a fixed number of rows. Then nothing waits for the GPU, and a frame can be captured in
    a graph. `capacities` implies that, and has those numbers for the next level, the one after it, and so on.
    """

    def __init__(
        self,
        coords: Tensor,
        *,
        padded: bool = False,
        shape: Size | None = None,
        ndim: int | None = None,
        capacities: Sequence[int] | None = None,
    ) -> None:
        expect("coords", coords, Tensor)
        self.coords, self.padded = coords, padded or capacities is not None
        self.ndim = as_int("ndim", ndim) if ndim is not None else len(shape) if hasattr(shape, "__len__") else 3  # type: ignore[arg-type]
        if not 1 <= self.ndim <= 3:
            raise InputError(f"the voxels have {self.ndim} axes; expected 1, 2 or 3")
        self.shape = None if shape is None else sizes("shape", shape, self.ndim)
        if self.shape is not None and min(self.shape) < 1:
            raise InputError(f"shape is {self.shape}; expected 1 or more")
        self.capacities = capacities_of(capacities)
        self._cache = Cache()
        self._in_graphs: list[Cache] = []  # outdated, but a CUDA graph still reads them
        self._shortcuts: dict[Hashable, Shortcut] = {}

    def coarser(self, stride: Size = 2) -> "Voxels":
        """The distinct `floor(xyz / stride)`."""
        return self._outputs(geometry_of("strided", self.ndim, 1, stride, 1))

    def reached(
        self,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        *,
        dilation: Size = 1,
        generative: bool = False,
    ) -> "Voxels":
        """All the sites that the taps of a regular convolution reach, or those of a generative one."""
        kind = "generative" if generative else "regular"
        return self._outputs(geometry_of(kind, self.ndim, kernel_size, stride, dilation, padding))  # type: ignore[arg-type]

    def submanifold_map(self, kernel_size: Size = 3, *, dilation: Size = 1) -> Map:
        """From these voxels to themselves."""
        return self._scheduled_map(geometry_of("submanifold", self.ndim, kernel_size, 1, dilation))

    def strided_map(self, kernel_size: Size = 2, stride: Size = 2, *, dilation: Size = 1) -> Map:
        """From these voxels to `coarser(stride)`."""
        return self._scheduled_map(geometry_of("strided", self.ndim, kernel_size, stride, dilation))

    def regular_map(
        self,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        *,
        dilation: Size = 1,
        generative: bool = False,
    ) -> Map:
        """From these voxels to those that `reached` gives for the same arguments."""
        kind = "generative" if generative else "regular"
        return self._scheduled_map(geometry_of(kind, self.ndim, kernel_size, stride, dilation, padding))  # type: ignore[arg-type]

    @past_default_device
    def _scheduled_map(self, geometry: Geometry) -> Map:
        map, _ = self._map(geometry)
        map._schedule(False)
        return map

    def _outputs(self, geometry: Geometry) -> "Voxels":
        rows, level, _ = self._level(geometry)
        check_on_device(rows.watch)
        return level

    def _find(self, geometry: Geometry, transposed: bool, for_gradient: bool, scheduled: bool) -> Shortcut:
        """For a layer, which is spared the steps that would only find that nothing has changed."""
        key = geometry, transposed, for_gradient, scheduled
        if not is_tracing() and (found := self._shortcuts.get(key)) is not None and self._holds(found):
            return found
        map, outputs = self._map(geometry)
        passage = passage_of(map, transposed, for_gradient, scheduled)
        watches = [map._ends[0].watch, map._watch, map._ends[1].watch][: 2 if outputs is None else 3]
        found = Shortcut(
            passage, map, outputs, tuple([it.tensor for it in watches]), tuple([it.version for it in watches])
        )
        if can_read(map.neighbor) and all(watch.trusts_version() for watch in watches):
            self._shortcuts[key] = found
        return found

    def _holds(self, found: Shortcut) -> bool:
        _, map, outputs, tensors, versions = found
        return (
            (self.coords is tensors[0] and version(tensors[0]) == versions[0])
            and (map.neighbor is tensors[1] and version(tensors[1]) == versions[1])
            and (outputs is None or (outputs.coords is tensors[2] and version(tensors[2]) == versions[2]))
            and not (map._watch.on_gpu and torch.cuda.is_current_stream_capturing())
        )

    def _rows(self) -> Rows:
        """Forgets all that was made of other coordinates."""
        rows = self._cache.get("rows", self.coords, self._survey)
        if not self._is_outdated(rows):
            return rows
        self._forget(rows)
        return self._cache.get("rows", self.coords, self._survey)

    def _checked_rows(self) -> Rows:
        """For an op that takes no map."""
        rows = self._rows()
        check_on_device(rows.watch)
        return rows

    def _survey(self) -> Rows:
        return survey(self.coords, self.padded, self.ndim)

    def _is_outdated(self, rows: Rows) -> bool:
        return rows.watch.tensor is not bare(self.coords) or rows.watch.edited()

    def _forget(self, rows: Rows) -> None:
        self._in_graphs += [self._cache] * rows.watch.used_in_graph
        self._cache = Cache()

    def _level(self, geometry: Geometry) -> tuple[Rows, "Voxels", Rows]:
        rows, key = self._rows(), ("level", *(geometry if geometry.reaches() else geometry.stride))
        level, its_rows = self._cache.get(key, rows.coords, lambda: self._make_level(rows, geometry))
        if level._is_outdated(its_rows):  # and so it is a level of other voxels now
            self._forget(rows)
            return self._level(geometry)
        return rows, level, its_rows

    def _make_level(self, rows: Rows, geometry: Geometry) -> tuple["Voxels", Rows]:
        shape = None if self.shape is None else geometry.out_shape(self.shape)
        capacity = self.capacities[0] if self.capacities else None
        if geometry.reaches():
            bounds = dict(zip(("bound_x", "bound_y", "bound_z"), shape or (), strict=False))
            most = rows.coords.shape[0] * geometry.reach()
            coords, count = find_sites(
                rows.coords, M=most if capacity is None else capacity, **geometry.window(), **bounds
            )
        else:
            capped = {} if capacity is None else {"capped": True, "M": capacity}
            coords, count = find_cells(rows.coords, stride=lifted(geometry.stride, 1), **capped)
        if not self.padded:
            coords = coords.narrow(0, 0, counted(count))
            coords = coords.clone() if geometry.reaches() else coords  # which frees the rest
        return distinct(coords, self.padded, shape, self.ndim, self.capacities[1:])

    def _map(self, geometry: Geometry) -> tuple[Map, "Voxels | None"]:
        self._check_axes(geometry)
        if geometry.kind == "submanifold":
            inputs = outputs = self._rows()
            level = None
        else:
            inputs, level, outputs = self._level(geometry)
        return self._cache.get(("map", *geometry), inputs.coords, lambda: map_between(inputs, outputs, geometry)), level

    def _unshared_map(self, geometry: Geometry) -> tuple[Map, "Voxels"]:
        """To a level that is made afresh, so that its caller alone sees any edits."""
        self._check_axes(geometry)
        inputs = self._rows()
        level, outputs = unseen(lambda: self._make_level(inputs, geometry))
        return unseen(lambda: map_between(inputs, outputs, geometry)), level

    def _check_axes(self, geometry: Geometry) -> None:
        if len(geometry.kernel) != self.ndim:
            raise InputError(f"the layer has {len(geometry.kernel)} axes, but its voxels have ndim={self.ndim}")


def map_between(inputs: Rows, outputs: Rows, geometry: Geometry) -> Map:
    out_coords, merge = None if outputs is inputs else outputs.coords, inputs.repeats is not None
    return OwnMap(neighbor_table(inputs.coords, out_coords, merge=merge, **geometry.window()), inputs, outputs)


def listed(coords: Tensor, padded: bool, shape: Sizes | None, ndim: int, capacities: Sequence[int]) -> Voxels:
    """Of the four columns that an op has written."""
    own = bare(coords if ndim == 3 else coords[:, : 1 + ndim].contiguous())
    return Voxels(own, padded=padded, shape=shape, ndim=ndim, capacities=capacities or None)


def distinct(
    coords: Tensor, padded: bool, shape: Sizes | None, ndim: int, capacities: Sequence[int]
) -> tuple[Voxels, Rows]:
    """The same, where none repeats, so that they need no survey."""
    voxels = listed(coords, padded, shape, ndim, capacities)
    copy = packed_copy(voxels.coords) if not coords.is_cuda and can_read(coords) else None  # NumPy may write to them
    known = Rows(Watch(voxels.coords, copy), bare(coords), None, bare(coords) if padded else None)
    return voxels, voxels._cache.get("rows", coords, lambda: known)
