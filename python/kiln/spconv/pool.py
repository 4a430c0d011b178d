"""spconv's pooling."""

from collections.abc import Hashable
from typing import Literal

import torch
from torch import Tensor

from kiln._errors import expect
from kiln._families import Size
from kiln._pytorch import past_default_device
from kiln.conv._geometry import geometry_of
from kiln.conv._maps import needs_gradient, passage_of
from kiln.conv._pooling import Mode, pool_through
from kiln.spconv.conv import check_axes, downward, onward
from kiln.spconv.core import ConvAlgo, SparseConvTensor, refuse
from kiln.spconv.modules import SparseModule


class SparsePool(SparseModule):
    _mode: Mode
    ndim: int
    subm = False

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        refuse(record_voxel_count=record_voxel_count)
        check_axes(self, self.ndim)
        step, self.indice_key, self.algo = kernel_size if stride is None else stride, indice_key, algo
        checked = geometry_of("regular", self.ndim, kernel_size, step, dilation, padding)
        self.kernel_size, self.stride, self.dilation, self.padding = map(list, checked[1:5])

    @past_default_device
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        expect("the layer's input", input, SparseConvTensor)
        data = downward(
            input, geometry_of("regular", self.ndim, self.kernel_size, self.stride, self.dilation, self.padding)
        )
        passage = passage_of(data.map, False, needs_gradient(input.features), scheduled=False)
        return onward(input, pool_through(passage, input.features, self._mode), data, self.indice_key)


class SparseGlobalPool(SparseModule):
    """Gives [batch_size, C], with zeros for an empty batch."""

    _reduction: Literal["amax", "mean"]

    def forward(self, input: SparseConvTensor) -> Tensor:
        features, batches = input.features.float(), input.indices[:, :1].long()
        # From NaN, so that amax's gradient never counts the initial value as a tie.
        blank = features.new_zeros(input.batch_size, features.shape[1]).index_fill(0, batches[:, 0], torch.nan)
        pooled = blank.scatter_reduce(0, batches.expand_as(features), features, self._reduction, include_self=False)
        return pooled.to(input.features.dtype)


class SparseGlobalMaxPool(SparseGlobalPool):
    _reduction = "amax"


class SparseGlobalAvgPool(SparseGlobalPool):
    _reduction = "mean"


class SparseMaxPool1d(SparsePool):
    _mode, ndim = "max", 1


class SparseMaxPool2d(SparsePool):
    _mode, ndim = "max", 2


class SparseMaxPool3d(SparsePool):
    _mode, ndim = "max", 3


class SparseMaxPool4d(SparsePool):
    _mode, ndim = "max", 4


class SparseAvgPool1d(SparsePool):
    _mode, ndim = "average", 1


class SparseAvgPool2d(SparsePool):
    _mode, ndim = "average", 2


class SparseAvgPool3d(SparsePool):
    _mode, ndim = "average", 3
