"""When one layer first runs, the library is told of all the others, so that it compiles them side by side.

That happens once for each `Occasion`, so a model that is validated before it trains does not compile one at a time.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from kiln import _native
from kiln._caches import is_tracing
from kiln._contexts import HOST, contexts
from kiln._forms import ambient
from kiln._outlines import with_texts
from kiln._pytorch import is_traced, own_parameter
from kiln._torch_op import autocast_dtype
from kiln.conv._epilogues import is_folding
from kiln.conv._geometry import Geometry, lifted
from kiln.conv._products import is_master, is_tiled, wants_schedule
from kiln.conv._voxels import Voxels

Occasion = tuple[bool, bool, bool]  # whether gradients are recorded, the voxels are padded, and the model is folded


class Level(NamedTuple):
    """What a layer's keys depend on, of the voxels that it may meet."""

    rows: int
    columns: int
    repeats: bool
    padded: bool
    capped: bool


class Problems(NamedTuple):
    forward: list[str]
    backward: list[str]


def present(**tensors: bool) -> str:
    names = ",".join(name for name, is_present in tensors.items() if is_present)
    return names and f"with={names}"


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of_features(weight: Tensor) -> str:
    return dtype_text(autocast_dtype(weight) or weight.dtype)


def sizes(rows: int, weight: Tensor, groups: int) -> str:
    columns, taps, depth = weight.shape
    return f"M={rows} Co={columns} V={taps} Ci={depth * groups} groups={groups}"


def tables(geometry: Geometry, level: Level) -> Iterator[str]:
    window, numbers = with_texts("", geometry.window().items())
    window += "".join(f" {name}={value}" for name, value in numbers.items())
    coords, outputs = f"N={level.rows} D={level.columns}", "Do=4 with=out_coords" * (geometry.kind != "submanifold")
    if geometry.reaches():
        yield f"conv.sites {coords}{window}"
    elif geometry.kind == "strided":
        stride = "x".join(map(str, lifted(geometry.stride, 1)))
        yield f"conv.downsample {coords} stride={stride} capped={level.capped}"
    yield f"conv.neighbors {coords}{window} merge={level.repeats} {outputs}"


def convolution(
    geometry: Geometry | None, inverse: bool, weight: Tensor, bias: bool, groups: int, level: Level
) -> Problems:
    """`weight` is [Co,V,Ci]. An inverse layer need not know its geometry."""
    taps, trains = weight.shape[1], torch.is_grad_enabled() and weight.requires_grad
    shape = f"{sizes(level.rows, weight, groups)} dtype={dtype_of_features(weight)} master_weights={is_master(weight)}"
    same = geometry is not None and geometry.kind == "submanifold"
    reads, writes = level.repeats and not inverse, level.repeats and (same or inverse)
    if same and taps == 1:
        voxels = {"repeats": level.repeats, "out_coords": level.padded}
        shape, maps, forward, backward = f"{shape} pointwise=true", [], voxels, voxels
    else:
        schedule = wants_schedule(weight, groups, trains)
        maps = [] if geometry is None else [*tables(geometry, level)]
        maps += [f"conv.schedule M={level.rows} V={taps}"] * schedule
        maps += [f"conv.transpose_map N={level.rows} V={taps} {present(repeats=level.repeats)}"] * (not same)
        forward = {"schedule": schedule, "repeats": reads, "out_coords": level.padded and bias}
        backward = {"schedule": schedule, "repeats": writes, "transposed": not same}
    if is_folding() and is_tiled(weight, groups):  # the product's epilogue is yet unknown
        return Problems(maps, [])
    gradients = [
        f"conv.backward_input {shape} {present(**backward)}",
        f"conv.backward_weight {shape} {present(grad_bias=bias, **forward)}",
    ]
    return Problems([*maps, f"conv.forward {shape} {present(bias=bias, **forward)}"], gradients * trains)


class Foreseen(nn.Module):
    """A layer that has a weight, and can say which problems it will pose."""

    def _problems(self, weight: Tensor, bias: bool, level: Level) -> Problems:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._announce()

    def _announce(self) -> None:
        self._foreseen: set[Occasion] = set()
        if not is_tracing():
            layers[self] = None

    def _meet(self, voxels: Voxels) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        occasion = torch.is_grad_enabled(), voxels.padded, is_folding()
        if occasion not in self._foreseen and not is_tracing() and not is_traced(voxels.coords):
            foresee(voxels, occasion)
            self._foreseen.add(occasion)


layers: WeakKeyDictionary[Foreseen, None] = WeakKeyDictionary()  # a set that keeps its order


def problems(device: torch.device, first: Level, occasion: Occasion) -> list[str]:
    """Of the layers on a device to which the occasion is new, roughly in the order of a step.

    Which level a layer will work on is unknown, so each is foreseen for the first level and for a coarser one.
    """
    forward: list[str] = []
    backward: list[str] = []
    for layer in [reference() for reference in layers.keyrefs()]:
        if layer is None or occasion in layer._foreseen:
            continue
        weight = own_parameter(layer, "weight")
        if weight is None or is_lazy(weight) or weight.device != device:
            continue
        layer._foreseen.add(occasion)
        bias = own_parameter(layer, "bias") is not None or is_parametrized(layer, "bias")
        for level in first, first._replace(columns=4, repeats=False):
            found = layer._problems(weight, bias, level)
            forward += found.forward
            backward += found.backward
    return list(dict.fromkeys(forward + backward[::-1]))


def foresee(voxels: Voxels, occasion: Occasion) -> None:
    _, coords, repeats, padding = voxels._rows()
    rows, columns = coords.shape
    first = Level(rows, columns, repeats is not None, padding is not None, bool(voxels.capacities))
    announce(coords.device, problems(coords.device, first, occasion))


def announce(device: torch.device, problems: Iterable[str]) -> None:
    """A problem that is refused is left for its own call to explain."""
    place = device.index if device.type == "cuda" else HOST, True
    for problem in problems:
        op, _, settings = problem.partition(" ")
        _native.foresee(contexts[place], place, f"{ambient(op, {})} {settings}")
