"""Which rows a sparse convolution joins. Layers that have the same geometry share a map."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from kiln._caches import Cache, Watch, can_read, has_version, is_tracing, unseen
from kiln._errors import InputError, expect
from kiln._pytorch import bare
from kiln.conv._rows import Rows, check_on_device, packed_copy
from kiln.conv._tables import make_schedule, narrow, transpose


class Map:
    """A table of neighbours, and once they are needed, its transpose and the schedules of both.

    `inputs` is the number of rows that it reads. A `submanifold` one is its own transpose, with the taps reversed.
    """

    def __init__(self, neighbor: Tensor, inputs: int, *, submanifold: bool = False) -> None:
        expect("neighbor", neighbor, Tensor)
        self._start(neighbor, inputs if isinstance(inputs, int | torch.SymInt) else operator.index(inputs), submanifold)
        self._schedule(False)

    def _start(self, neighbor: Tensor, inputs: int, submanifold: bool, ends: tuple[Rows, ...] = ()) -> None:
        self.neighbor, self.inputs, self.submanifold = bare(neighbor), inputs, submanifold
        self._ends = ends  # of the inputs and the outputs, if it is a Voxels' own
        self._in_graphs: list[Cache] = []
        self._forget()

    def _forget(self) -> None:
        neighbor = self.neighbor
        lent = not neighbor.is_cuda and can_read(neighbor) and not self._ends  # NumPy may write to it
        uncounted = lent or (not is_tracing() and not has_version(neighbor))
        copy = unseen(lambda: packed_copy(neighbor)) if uncounted else None
        self._cache, self._watch = Cache(), Watch(neighbor, copy)

    def _refresh(self) -> None:
        for rows in self._ends[:1] if self.submanifold else self._ends:
            if rows.watch.edited():
                raise InputError("the coordinates were edited after this map was made; ask their Voxels for it again")
            check_on_device(rows.watch)
        if self._watch.tensor is not self.neighbor or self._watch.edited():
            self._in_graphs += [self._cache] * self._watch.used_in_graph
            self._forget()
        check_on_device(self._watch)

    def _table(self, transposed: bool) -> Tensor:
        return self._cache.get(("table", transposed), self.neighbor, self._transpose if transposed else self._narrow)

    def _schedule(self, transposed: bool) -> Tensor:
        table = self._table(transposed)
        return self._cache.get(("schedule", transposed), table, lambda: bare(make_schedule(table)))

    def _narrow(self) -> Tensor:
        copy = self._watch.copy  # which autograd can save, unlike an inference tensor
        return bare(narrow("neighbor", self.neighbor if copy is None else copy))

    def _transpose(self) -> Tensor:
        neighbor = self._table(False)
        if self.submanifold and self._ends:
            return bare(neighbor.flip(1))
        return bare(transpose(neighbor, self._ends[0].repeats if self._ends else None, N=self.inputs))


class OwnMap(Map):
    """One between two sets of voxels. It has no schedule until a layer wants one."""

    def __init__(self, neighbor: Tensor, inputs: Rows, outputs: Rows) -> None:
        self._start(neighbor, inputs.coords.shape[0], outputs is inputs, (inputs, outputs))


class Route(NamedTuple):
    """A map in one direction, as conv.forward takes it. The last four are hints for its gradient."""

    neighbor: Tensor
    schedule: Tensor | None
    repeats: Tensor | None  # of the rows that it reads
    submanifold: bool
    transposed: Tensor | None
    transposed_schedule: Tensor | None
    out_repeats: Tensor | None


class Passage(NamedTuple):
    route: Route
    rows: int  # that it reads
    out_padding: Tensor | None


def passage_of(map: Map, transposed: bool, for_gradient: bool, scheduled: bool = True) -> Passage:
    """`for_gradient` says whether the input needs one."""
    expect("map", map, Map)
    map._refresh()

    def tables(direction: bool) -> tuple[Tensor, Tensor | None]:
        return map._table(direction), map._schedule(direction) if scheduled else None

    start, end = (map._ends[::-1] if transposed else map._ends) or (None, None)
    submanifold = map.submanifold and not transposed
    back, its_schedule = tables(not transposed) if for_gradient and not submanifold else (None, None)
    if transposed and back is None:
        back = map._table(False)
    repeats, out_repeats, padding = (start.repeats, end.repeats, end.padding) if start and end else (None, None, None)
    route = Route(*tables(transposed), repeats, submanifold, back, its_schedule, out_repeats)
    return Passage(route, map.neighbor.shape[0] if transposed else map.inputs, padding)


def needs_gradient(input: Tensor) -> bool:
    expect("input", input, Tensor)
    return torch.is_grad_enabled() and input.requires_grad


def check_rows(input: Tensor, rows: int) -> None:
    shape = input.shape
    if len(shape) == 2 and shape[0] != rows:
        raise InputError(f"input has {shape[0]} rows, but there are {rows} voxels to read")
