"""spconv's tensor."""

from collections.abc import Hashable, Sequence
from enum import Enum
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from kiln._errors import InputError, expect
from kiln.conv import Map, SparseTensor, Voxels
from kiln.conv._epilogues import result_of
from kiln.conv._geometry import Geometry


class ConvAlgo(Enum):
    """Has no effect: the tuner chooses."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class IndiceData(NamedTuple):
    """What a layer leaves under its `indice_key`."""

    inputs: Voxels
    outputs: Voxels
    geometry: Geometry
    map: Map

    @property
    def indices(self) -> Tensor:
        return self.inputs.coords

    @property
    def out_indices(self) -> Tensor:
        return self.outputs.coords


def refuse(**options: object) -> None:
    for name, value in options.items():
        if value and getattr(value, "name", None) != "None_":  # which is the activation that does nothing
            raise InputError(f"kiln.spconv does not support {name}={value!r}")


class SparseConvTensor:
    """`features` [N,C] at `indices` [N,1+ndim], whose first column is the batch."""

    # Some programs copy these from tensor to tensor.
    benchmark = False
    benchmark_record = thrust_allocator = _timer = int8_scale = None

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Hashable, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        refuse(benchmark=benchmark, enable_timer=enable_timer)
        expect("features", features, Tensor)
        expect("indices", indices, Tensor)
        if indices.dim() != 2 or indices.shape[1] != 1 + len(spatial_shape):
            columns = f"a batch and the {len(spatial_shape)} axes of spatial_shape"
            raise InputError(f"indices has the shape {list(indices.shape)}; expected rows of {columns}")
        self._features, self.indices, self.batch_size = features, indices, batch_size
        self.spatial_shape = [int(extent) for extent in spatial_shape]
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.force_algo = grid, voxel_num, force_algo
        self._known: Voxels | None = None

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    @property
    def features(self) -> Tensor:
        return result_of(self._features)

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = features

    @property
    def voxels(self) -> Voxels:
        """For `kiln.conv`. A tensor that was put together from another's parts finds that one's by its keys."""
        known, shape = self._known, tuple(self.spatial_shape)
        if known is not None and known.coords is self.indices and known.shape == shape:
            return known
        for data in self.indice_dict.values():
            for voxels in data.inputs, data.outputs:
                if voxels.coords is self.indices and voxels.shape == shape:
                    self._known = voxels
                    return voxels
        self._known = Voxels(self.indices, shape=shape)
        return self._known

    @property
    def spatial_size(self) -> int:
        return prod(self.spatial_shape)

    def find_indice_pair(self, key: Hashable) -> IndiceData | None:
        return self.indice_dict.get(key)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        tensor = object.__new__(SparseConvTensor)
        tensor._features, tensor.indices, tensor.batch_size = feature, self.indices, self.batch_size
        tensor.spatial_shape, tensor.indice_dict, tensor._known = [*self.spatial_shape], self.indice_dict, self._known
        tensor.grid, tensor.voxel_num, tensor.force_algo = self.grid, self.voxel_num, self.force_algo
        return tensor

    def _moved(self, features: Tensor, voxels: Voxels, keyed: dict[Hashable, IndiceData]) -> "SparseConvTensor":
        tensor = self.replace_feature(features)
        tensor.indices, tensor.spatial_shape = voxels.coords, list(voxels.shape or ())
        tensor._known, tensor.indice_dict = voxels, keyed
        return tensor

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        indices = self.indices[valid_indices]
        return SparseConvTensor(self._features[valid_indices], indices, self.spatial_shape, self.batch_size)

    def dense(self, channels_first: bool = True) -> Tensor:
        return SparseTensor(self._features, self.voxels).to_dense(self.batch_size, channels_last=not channels_first)

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The channels of `x` are last."""
        found = SparseTensor.from_dense(x, channels_last=True)
        tensor = cls(found.features, found.voxels.coords, x.shape[1:-1], len(x))
        tensor._known = found.voxels
        return tensor

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def __add__(self, other: Any) -> "SparseConvTensor":  # noqa: ANN401
        return self.replace_feature(self._features + getattr(other, "features", other))

    __radd__ = __add__
