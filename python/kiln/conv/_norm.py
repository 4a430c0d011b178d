"""Batch normalization that knows of padding, with a skip and an activation."""

from typing import Literal

import torch
from torch import Tensor, nn

from kiln._errors import InputError
from kiln._pytorch import member, past_default_device
from kiln._torch_op import TorchOp
from kiln.conv import _epilogues
from kiln.conv._foresight import Foreseen, Level, Problems, dtype_of_features, dtype_text, present
from kiln.conv._tensor import SparseTensor, check_tensor

Activation = Literal["relu", "leaky_relu", "gelu", "silu"]

_norm, _running = TorchOp("conv.batch_norm"), TorchOp("conv.running_statistics")
NAMES = "input", "weight", "bias", "skip", "coords", "activation", "eps", "slope", "mean", "variance", "statistics"
RUNNING = "statistics", "mean", "variance", "batches", "momentum", "cumulative"


class BatchNorm(Foreseen, nn.BatchNorm1d):
    """`activation(norm(x) + skip)` as one op. It has the state of `torch.nn.BatchNorm1d`, and leaves out padding."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if activation is not None and activation not in _epilogues.ACTIVATIONS:
            raise InputError(
                f"activation is {activation!r}; expected None or one of {', '.join(_epilogues.ACTIVATIONS)}"
            )
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.activation, self.negative_slope = activation, negative_slope
        self._announce()

    @past_default_device
    def forward(self, x: SparseTensor, skip: SparseTensor | Tensor | None = None) -> SparseTensor:  # type: ignore[override]
        check_tensor(x)
        self._meet(x.voxels)
        if isinstance(skip, SparseTensor):
            if skip.voxels is not x.voxels:
                raise InputError("skip lies on other voxels than the input")
            skip = skip.features
        padding = x.voxels._checked_rows().padding if x.voxels.padded else None
        mean, variance = member(self, "running_mean"), member(self, "running_var")
        frozen, tracks = mean is not None and not self.training, mean is not None and self.track_running_stats
        weight, bias, features = member(self, "weight"), member(self, "bias"), x.features
        if _epilogues.is_folding():
            if frozen and (folded := self._folded(features, skip, padding)) is not None:
                return x.with_features(folded)
            features, skip = _epilogues.settled(features), _epilogues.settled(skip)
        given = (mean, variance, None) if frozen else (None, None, tracks or None)
        scalars = self.activation, float(self.eps), float(self.negative_slope)
        output, *statistics = _norm.apply(NAMES, (features, weight, bias, skip, padding, *scalars, *given))
        if statistics:
            pace = float(self.momentum or 0), self.momentum is None
            _running.apply(
                RUNNING, (statistics[0].detach(), mean, variance, member(self, "num_batches_tracked"), *pace)
            )
        return x.with_features(output)

    def _folded(self, features: Tensor, skip: Tensor | None, padding: Tensor | None) -> Tensor | None:
        y = _epilogues.normalized(features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        if y is not None and skip is not None:
            y = _epilogues.added(y, skip, in_place=True)
        if y is not None and self.activation is not None:
            y = _epilogues.activated(y, self.activation, True, self.negative_slope)
        return y if y is None or padding is None else _epilogues.masked(y, padding)

    def _problems(self, weight: Tensor, bias: bool, level: Level) -> Problems:
        """Only a layer with an activation is taken to have a skip, perhaps."""
        if _epilogues.is_folding():
            return Problems([], [])
        channels = f"C={self.num_features} channel_dtype={dtype_text(weight.dtype)}"
        settings = f"N={level.rows} {channels} dtype={dtype_of_features(weight)} activation={self.activation or 'none'}"
        frozen, found = self.running_mean is not None and not self.training, Problems([], [])
        trains, tracks = torch.is_grad_enabled() and weight.requires_grad, not frozen and self.track_running_stats
        for skip in (False, True) if self.activation else (False,):
            given = {"weight": True, "bias": bias, "skip": skip, "coords": level.padded}
            given |= {"mean": frozen, "variance": frozen, "statistics": not frozen and (trains or tracks)}
            found.forward.append(f"conv.batch_norm {settings} {present(**given)}")
            if trains:
                gradients = present(**given, grad_weight=True, grad_bias=bias, grad_skip=skip)
                found.backward.append(f"conv.batch_norm_backward {settings} {gradients}")
        if tracks:
            found.forward.append(f"conv.running_statistics {channels} cumulative={self.momentum is None} with=batches")
        return found

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"  # type: ignore[no-untyped-call]
