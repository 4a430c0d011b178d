"""The convolutions, as modules."""

from math import prod
from typing import cast

import torch
from torch import Tensor, nn

from kiln._errors import InputError, as_int
from kiln._families import Size
from kiln._pytorch import member, past_default_device
from kiln.conv._foresight import Foreseen, Level, Problems, convolution
from kiln.conv._geometry import Geometry, Kind, geometry_of
from kiln.conv._maps import needs_gradient
from kiln.conv._products import pointwise, through, wants_schedule
from kiln.conv._tensor import SparseTensor, check_tensor
from kiln.conv._voxels import Voxels

UNPRUNED = ", whose voxels have not been pruned or edited"


def check_channels(in_channels: int, out_channels: int, groups: int) -> None:
    if min(in_channels, out_channels) < 1:
        raise InputError(f"in_channels is {in_channels} and out_channels is {out_channels}; expected 1 or more")
    if as_int("groups", groups) < 1 or in_channels % groups or out_channels % groups:
        raise InputError(f"groups is {groups}; expected a divisor of {in_channels} and {out_channels} channels")


def draw_parameters(layer: nn.Module, weight: Tensor) -> None:
    """As PyTorch's convolutions do. The weight's first axis is its outputs."""
    bound = prod(weight.shape[1:]) ** -0.5
    for name, parameter in layer.named_parameters():
        if "." not in name or name.startswith("parametrizations."):  # and not a child module's
            nn.init.uniform_(parameter, -bound, bound)


def needs(input: Tensor, weight: Tensor, groups: int) -> tuple[bool, bool]:
    """Whether a layer needs its map's transpose for a gradient, and whether it needs schedules."""
    for_gradient = needs_gradient(input)
    trains = for_gradient or (torch.is_grad_enabled() and weight.requires_grad)
    return for_gradient, wants_schedule(weight, groups, trains)


class Convolution(Foreseen):
    _kind: Kind
    _ndim, _inverse = 3, False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 2,
        stride: Size = 2,
        padding: Size = 0,
        output_padding: Size = 0,
        *,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_channels(in_channels, out_channels, groups)
        geometry = geometry_of(self._kind, self._ndim, kernel_size, stride, dilation, padding, output_padding)
        _, self.kernel_size, self.stride, self.dilation, self.padding, self.output_padding = geometry
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, int(groups)
        shape = out_channels, prod(self.kernel_size), in_channels // groups
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(out_channels, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()
        self._announce()

    def _geometry(self) -> Geometry:
        return Geometry(self._kind, self.kernel_size, self.stride, self.dilation, self.padding, self.output_padding)

    def _problems(self, weight: Tensor, bias: bool, level: Level) -> Problems:
        if weight.dim() != 3:
            return Problems([], [])
        return convolution(self._geometry(), self._inverse, weight, bias, self.groups, level)

    @past_default_device
    def forward(self, x: SparseTensor) -> SparseTensor:
        check_tensor(x)
        self._meet(x.voxels)
        geometry, weight, bias = self._geometry(), member(self, "weight"), member(self, "bias")
        if geometry.is_pointwise():
            return x.with_features(pointwise(x.voxels, x.features, weight, bias, self.groups))
        if self._inverse and not x.finer:
            raise self._undoes_nothing()
        start = x.finer[-1] if self._inverse else x.voxels
        found = start._find(geometry, self._inverse, *needs(x.features, weight, self.groups))
        if self._inverse and found.outputs is not x.voxels:
            raise self._undoes_nothing()
        features = through(found.passage, x.features, weight, bias, self.groups)
        if self._kind == "submanifold":
            return SparseTensor(features, start, x.finer)
        if self._inverse:
            return SparseTensor(features, start, x.finer[:-1])
        return SparseTensor(features, cast(Voxels, found.outputs), (*x.finer, start))

    def _undoes_nothing(self) -> InputError:
        if self._kind == "strided":
            return InputError(
                f"a transposed convolution of stride {self.stride} must undo a strided one of that stride{UNPRUNED}"
            )
        return InputError(f"an inverse convolution must undo a regular layer with {self._window_text()}{UNPRUNED}")

    def reset_parameters(self) -> None:
        draw_parameters(self, self.weight)

    def _window_text(self) -> str:
        padding = f", padding={self.padding}" * self._geometry().reaches()
        return f"kernel_size={self.kernel_size}, stride={self.stride}{padding}, dilation={self.dilation}"

    def extra_repr(self) -> str:
        channels = f"{self.weight.shape[2] * self.groups}, {self.weight.shape[0]}"
        groups = f", groups={self.groups}" * (self.groups > 1)
        return f"{channels}, {self._window_text()}{groups}, bias={self.bias is not None}"


class Submanifold(Convolution):
    _kind = "submanifold"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        *,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            1,
            dilation=dilation,
            groups=groups,
            bias=bias,
            device=device,
            dtype=dtype,
        )


class Strided(Convolution):
    _kind = "strided"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 2,
        stride: Size = 2,
        *,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            dilation=dilation,
            groups=groups,
            bias=bias,
            device=device,
            dtype=dtype,
        )


class Regular(Convolution):
    _kind = "regular"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        *,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation=dilation,
            groups=groups,
            bias=bias,
            device=device,
            dtype=dtype,
        )


class SubmanifoldConv3d(Submanifold):
    """Has an output at each of its inputs."""


class StridedConv3d(Strided):
    """Has an output at each `floor(xyz / stride)` of its inputs."""


class TransposedConv3d(Strided):
    """Goes back to the voxels that the latest strided layer came from."""

    _inverse = True


class Conv3d(Regular):
    """Has an output at every site that a tap reaches, where `torch.nn.Conv3d` would have more than its bias."""


class InverseConv3d(Regular):
    """Goes back to the voxels that the latest `Conv3d` or pooling came from. It has the same window."""

    _inverse = True


class GenerativeConv3d(Convolution):
    """Has an output at every site where `torch.nn.ConvTranspose3d` would have more than its bias."""

    _kind = "generative"


class SubmanifoldConv2d(Submanifold):
    """`SubmanifoldConv3d` in a plane."""

    _ndim = 2


class StridedConv2d(Strided):
    """`StridedConv3d` in a plane."""

    _ndim = 2


class TransposedConv2d(Strided):
    """`TransposedConv3d` in a plane."""

    _ndim, _inverse = 2, True


class Conv2d(Regular):
    """`Conv3d` in a plane."""

    _ndim = 2


class InverseConv2d(Regular):
    """`InverseConv3d` in a plane."""

    _ndim, _inverse = 2, True


class GenerativeConv2d(Convolution):
    """`GenerativeConv3d` in a plane."""

    _kind, _ndim = "generative", 2
