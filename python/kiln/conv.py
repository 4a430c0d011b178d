"""Sparse 3D convolution."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from kiln._caches import is_tracing
from kiln._derivatives import Context, Gradients, differentiable, gradient
from kiln._errors import InputError, expect
from kiln._foresight import Geometry, Kind, foresee, unseen_layers
from kiln._maps import Map, Voxels, route, scheduled
from kiln._ops import autocast, custom_op, expect_tensors, is_traced, launch, precision
from kiln._tables import Size, downsample, neighbors, transpose, triple

__all__ = [
    "Map",
    "SparseTensor",
    "StridedConv3d",
    "SubmanifoldConv3d",
    "TransposedConv3d",
    "Voxels",
    "convolve",
    "downsample",
    "neighbors",
]

STRIDED = "input", "grad_output"


@custom_op("conv_forward")
def _forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    neighbor: Tensor,
    schedule: Tensor,
    transposed: Tensor | None,
    transposed_schedule: Tensor | None,
    submanifold: bool,
    repeats: Tensor | None = None,
    out_repeats: Tensor | None = None,
    out_coords: Tensor | None = None,
) -> Tensor:
    """The transpose, `submanifold` and `out_repeats` serve the gradient of the input."""
    output = input.new_empty(neighbor.shape[:1] + weight.shape[:1])
    inputs = {"input": input, "weight": weight, "bias": bias, "neighbor": neighbor, "schedule": schedule}
    inputs |= {"repeats": repeats, "out_coords": out_coords}
    launch(f"conv.forward {precision()}", inputs, {"output": output}, STRIDED)
    return output


@gradient
@custom_op("conv_backward_input")
def _backward_input(
    grad_output: Tensor, weight: Tensor, table: Tensor, schedule: Tensor, transposed: bool, repeats: Tensor | None
) -> Tensor:
    grad_input = grad_output.new_empty(table.shape[0], weight.shape[2])
    inputs = {"grad_output": grad_output, "weight": weight, "schedule": schedule, "repeats": repeats}
    inputs["transposed" if transposed else "neighbor"] = table
    launch(f"conv.backward_input {precision()}", inputs, {"grad_input": grad_input}, STRIDED)
    return grad_input


@gradient
@custom_op("conv_backward_weight")
def _backward_weight(
    grad_output: Tensor,
    input: Tensor,
    neighbor: Tensor,
    schedule: Tensor,
    with_bias: bool,
    repeats: Tensor | None,
    out_coords: Tensor | None,
) -> tuple[Tensor, Tensor]:
    grad_weight = input.new_empty(grad_output.shape[1], neighbor.shape[1], input.shape[1])
    grad_bias = input.new_empty(grad_output.shape[1] if with_bias else 0)
    inputs = {"grad_output": grad_output, "input": input, "neighbor": neighbor, "schedule": schedule}
    voxels = {"repeats": repeats, "out_coords": out_coords if with_bias else None}
    outputs = {"grad_weight": grad_weight, "grad_bias": grad_bias if with_bias else None}
    launch(f"conv.backward_weight {precision()}", inputs | voxels, outputs, STRIDED)
    return grad_weight, grad_bias


def _save(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], *inputs[3:7], *inputs[8:])
    ctx.submanifold = inputs[7]


def _backward(ctx: Context, grad_output: Tensor) -> Gradients:
    input, weight, neighbor, schedule, transposed, transposed_schedule, *voxels = ctx.saved_tensors
    repeats, out_repeats, out_coords = voxels
    of_input, of_weight, of_bias = ctx.needs_input_grad[:3]
    grad_input = grad_weight = grad_bias = None
    if of_input and ctx.submanifold:
        grad_input = _backward_input(grad_output, weight, neighbor, schedule, False, out_repeats)
    elif of_input:
        if transposed is None:  # a graph that was traced without this gradient
            transposed, transposed_schedule = scheduled(transpose(neighbor, input.shape[0], repeats))
        grad_input = _backward_input(grad_output, weight, transposed, transposed_schedule, True, out_repeats)
    if of_weight or of_bias:
        grad_weight, grad_bias = _backward_weight(grad_output, input, neighbor, schedule, of_bias, repeats, out_coords)
    return grad_input, grad_weight, grad_bias if of_bias else None


_convolve = differentiable(_forward, _save, _backward)


def convolve(
    input: Tensor, weight: Tensor, map: Map, bias: Tensor | None = None, *, transposed: bool = False
) -> Tensor:
    """`input` [N,Ci] and `weight` [Co,V,Ci] give [M,Co]. `transposed` goes from the map's outputs to its inputs."""
    expect_tensors({"weight": weight}, bias=bias)
    neighbor, schedule, repeats, out_repeats, out_padding = route(input, map, transposed)
    submanifold = map.submanifold and not transposed
    needs_opposite = transposed or (torch.is_grad_enabled() and input.requires_grad and not submanifold)
    opposite, its_schedule = map._table(not transposed) if needs_opposite else (None, None)
    tables = neighbor, schedule, opposite, its_schedule, submanifold, repeats, out_repeats
    return _convolve(autocast(input), autocast(weight), autocast(bias), *tables, None if bias is None else out_padding)


@dataclass(frozen=True, eq=False)
class SparseTensor:
    """A row of features for each voxel. `finer` has the levels that strided layers came from, the latest last."""

    features: Tensor
    voxels: Voxels
    finer: tuple[Voxels, ...] = ()

    def with_features(self, features: Tensor) -> "SparseTensor":
        return SparseTensor(features, self.voxels, self.finer)


# FSDP and its like find the tensors of a module's inputs and outputs by this.
_pytree.register_pytree_node(
    SparseTensor,
    lambda x: ([x.features], (x.voxels, x.finer)),
    lambda leaves, levels: SparseTensor(*leaves, *levels),
    flatten_with_keys_fn=lambda x: ([(_pytree.GetAttrKey("features"), x.features)], (x.voxels, x.finer)),
)


class _Conv3d(nn.Module):
    _kind: Kind

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 2,
        stride: Size = 2,
        *,
        dilation: Size = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = triple("kernel_size", kernel_size), triple("stride", stride)
        self.dilation = triple("dilation", dilation)
        if min(in_channels, *self.kernel_size) < 1:
            raise InputError(f"in_channels is {in_channels} and kernel_size is {kernel_size}; expected 1 or more")
        shape = out_channels, prod(self.kernel_size), in_channels
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(out_channels, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()
        self._announce()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._announce()

    def _announce(self) -> None:
        if not is_tracing():
            unseen_layers[self] = Geometry(self._kind, self.kernel_size, self.stride, self.dilation)

    def _meet(self, x: SparseTensor) -> None:
        expect("the layer's input", x, SparseTensor)
        expect("voxels", x.voxels, Voxels)
        if not is_tracing() and self in unseen_layers and not is_traced(x.voxels.coords):
            foresee(self, x.voxels._rows())

    def reset_parameters(self) -> None:
        bound = prod(self.weight.shape[1:]) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        geometry = f"kernel_size={self.kernel_size}, stride={self.stride}, dilation={self.dilation}"
        return f"{self.weight.shape[2]}, {self.weight.shape[0]}, {geometry}, bias={self.bias is not None}"


class SubmanifoldConv3d(_Conv3d):
    """Has an output at each of its inputs."""

    _kind = "submanifold"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        *,
        dilation: Size = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, 1, dilation=dilation, bias=bias, device=device, dtype=dtype
        )

    def forward(self, x: SparseTensor) -> SparseTensor:
        self._meet(x)
        map = x.voxels.submanifold_map(self.kernel_size, dilation=self.dilation)
        return x.with_features(convolve(x.features, self.weight, map, self.bias))


class StridedConv3d(_Conv3d):
    """Has an output at each `floor(xyz / stride)` of its inputs."""

    _kind = "strided"

    def forward(self, x: SparseTensor) -> SparseTensor:
        self._meet(x)
        map = x.voxels.strided_map(self.kernel_size, self.stride, dilation=self.dilation)
        features = convolve(x.features, self.weight, map, self.bias)
        return SparseTensor(features, x.voxels.coarser(self.stride), (*x.finer, x.voxels))


class TransposedConv3d(_Conv3d):
    """Goes back to the voxels that the latest strided layer came from."""

    _kind = "transposed"

    def forward(self, x: SparseTensor) -> SparseTensor:
        self._meet(x)
        if not x.finer or x.finer[-1].coarser(self.stride) is not x.voxels:
            raise InputError(f"a transposed convolution of stride {self.stride} must undo a strided one of that stride")
        map = x.finer[-1].strided_map(self.kernel_size, self.stride, dilation=self.dilation)
        features = convolve(x.features, self.weight, map, self.bias, transposed=True)
        return SparseTensor(features, x.finer[-1], x.finer[:-1])
