"""Sparse 3D convolution. Maps are values, so a call that does not use a part of one leaves that for XLA to drop."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
from jax import Array

from kiln._errors import InputError, as_int, expect
from kiln._families import Size, Triple, triple
from kiln.jax._op import apply, as_array, op

__all__ = ["Map", "Voxels", "convolve", "downsample", "neighbors"]

_neighbors, _downsample, _repeats = op("conv.neighbors"), op("conv.downsample"), op("conv.repeats")
_schedule, _transpose, _narrow = op("conv.schedule"), op("conv.transpose_map"), op("conv.narrow")


def _int32(name: str, given: Array) -> Array:
    """A value that does not fit is an error."""
    if (
        not hasattr(given, "dtype")
        or given.ndim != 2
        or given.dtype.name not in ("int8", "uint8", "int16", "int32", "int64")
    ):
        raise InputError(f"{name} is {getattr(given, 'dtype', type(given).__name__)}; expected rows of int32 or int64")
    indices = as_array(name, given)
    narrowed: Array = _narrow(indices.ravel()).reshape(indices.shape) if indices.dtype == jnp.int64 else indices
    return narrowed.astype(jnp.int32)


def neighbors(
    coords: Array, out_coords: Array | None = None, kernel_size: Size = 3, stride: Size = 1, dilation: Size = 1
) -> Array:
    """[M,V]: the row of `coords` under each tap of each output, or -1. No voxel of `coords` may repeat."""
    outputs = None if out_coords is None else _int32("out_coords", out_coords)
    table: Array = _neighbors(_int32("coords", coords), outputs, **_window(kernel_size, stride, dilation))
    return table


def _window(kernel_size: Size, stride: Size, dilation: Size) -> dict[str, Triple]:
    kernel = triple("kernel_size", kernel_size)
    return {"kernel": kernel, "stride": triple("stride", stride), "dilation": triple("dilation", dilation)}


def downsample(coords: Array, stride: Size = 2) -> tuple[Array, Array]:
    """The distinct coarse voxels, padded to as many rows as `coords`, and their count."""
    out_coords, count = _downsample(_int32("coords", coords), stride=triple("stride", stride))
    return out_coords, count


class Rows(NamedTuple):
    """What a convolution needs to know of the voxels at one end of a map."""

    repeats: Array | None = None
    padding: Array | None = None  # their coordinates, if any row can be padding


@jax.tree_util.register_pytree_node_class
class Map:
    """A table of neighbours with its schedule. `inputs` is the number of rows that it reads.

    A `submanifold` one is its own transpose, with the taps reversed.
    """

    def __init__(self, neighbor: Array, inputs: int, *, submanifold: bool = False) -> None:
        self.neighbor, self.inputs, self.submanifold = (
            _int32("neighbor", neighbor),
            as_int("inputs", inputs),
            submanifold,
        )
        self.schedule: Array = _schedule(self.neighbor)
        self._ends = Rows(), Rows()

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.neighbor, self.schedule, self._ends), (self.inputs, self.submanifold)

    @classmethod
    def tree_unflatten(cls, facts: Any, parts: Any) -> "Map":  # noqa: ANN401
        map = object.__new__(cls)
        (map.neighbor, map.schedule, map._ends), (map.inputs, map.submanifold) = parts, facts
        return map

    def _tables(self, input: Array, transposed: bool) -> dict[str, Any]:
        rows = len(self.neighbor) if transposed else self.inputs
        if getattr(input, "ndim", None) == 2 and len(input) != rows:
            raise InputError(f"input has {len(input)} rows, but the map reads {rows}")
        if not transposed:
            return {"neighbor": self.neighbor, "schedule": self.schedule, "repeats": self._ends[0].repeats}
        repeats = self._ends[0].repeats
        back = self.neighbor[:, ::-1] if self.submanifold else _transpose(self.neighbor, repeats, N=self.inputs)
        return {"neighbor": back, "schedule": _schedule(back), "repeats": self._ends[1].repeats}

    def _hints(self, transposed: bool) -> dict[str, Any]:
        """What a gradient takes."""
        hints = {"out_repeats": self._ends[not transposed].repeats, "submanifold": self.submanifold and not transposed}
        return hints | ({"transposed": self.neighbor, "transposed_schedule": self.schedule} if transposed else {})


def convolve(input: Array, weight: Array, map: Map, bias: Array | None = None, *, transposed: bool = False) -> Array:
    """`input` [N,Ci] and `weight` [Co,V,Ci] give [M,Co]. `transposed` goes from the map's outputs to its inputs."""
    expect("map", map, Map)
    arguments = {"input": input, "weight": weight, "bias": bias} | map._tables(input, transposed)
    arguments["out_coords"] = None if bias is None else map._ends[not transposed].padding
    return apply("conv.forward", (arguments | map._hints(transposed)).items())[0]


class Voxels:
    """Integer rows of (batch, x, y, z) or (x, y, z), and the maps and coarser levels made from them so far.

    With `padded`, a row with a negative batch is padding, and a coarser level keeps as many rows as this one. Only
    then can a level be made under `jit`.
    """

    _rows: Rows

    def __init__(self, coords: Array, *, padded: bool = False) -> None:
        self._start(_int32("coords", coords), padded)
        self._rows = self._rows._replace(repeats=_repeats(self.coords, padded=padded))

    def _start(self, coords: Array, padded: bool) -> None:
        self.coords, self.padded = coords, padded
        self._rows = Rows(None, coords if padded and coords.shape[1] == 4 else None)
        self._made: dict[object, Any] = {}
        self._trace = jax.extend.core.get_opaque_trace_state()

    def _once(self, key: object, make: Callable[[], Any]) -> Any:  # noqa: ANN401
        """What a transformation makes must not outlive it."""
        if key in self._made:
            return self._made[key]
        lasts = jax.extend.core.get_opaque_trace_state() == self._trace
        return self._made.setdefault(key, make()) if lasts else make()

    def coarser(self, stride: Size = 2) -> "Voxels":
        """The distinct `floor(xyz / stride)`."""

        def make() -> Voxels:
            with jax.ensure_compile_time_eval():
                coords, count = downsample(self.coords, stride)
                if not self.padded and isinstance(count, jax.core.Tracer):
                    raise InputError("a coarser level of traced coordinates has no size yet; make them padded=True")
                level = object.__new__(Voxels)
                level._start(coords if self.padded else coords[: int(count[0])], self.padded)
            return level

        level: Voxels = self._once(triple("stride", stride), make)
        return level

    def _map(self, outputs: "Voxels", window: dict[str, Triple]) -> Map:
        def make() -> Map:
            out_coords, merge = None if outputs is self else outputs.coords, self._rows.repeats is not None
            neighbor = _neighbors(self.coords, out_coords, **window, merge=merge)
            map = Map(neighbor, len(self.coords), submanifold=outputs is self)
            map._ends = self._rows, outputs._rows
            return map

        found: Map = self._once((outputs is self, *window.values()), make)
        return found

    def submanifold_map(self, kernel_size: Size = 3, *, dilation: Size = 1) -> Map:
        """From these voxels to themselves."""
        window = _window(kernel_size, 1, dilation)
        if prod(window["kernel"]) % 2 == 0:
            raise InputError(f"kernel_size is {window['kernel']}; a submanifold convolution needs odd ones")
        return self._map(self, window)

    def strided_map(self, kernel_size: Size = 2, stride: Size = 2, *, dilation: Size = 1) -> Map:
        """From these voxels to `coarser(stride)`."""
        return self._map(self.coarser(stride), _window(kernel_size, stride, dilation))
