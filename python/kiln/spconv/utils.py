"""spconv's voxelizers. Their coordinates are z, y, x, in order of first appearance."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kiln._errors import InputError, expect
from kiln.conv._points import grid_of, voxelize_op
from kiln.spconv._install import unsupported

__getattr__ = unsupported


def in_f32(values: Sequence[float]) -> Tensor:
    return torch.tensor([float(value) for value in values], dtype=torch.float32, device="cpu")


class PointToVoxel:
    """Keeps the first `max_num_voxels` voxels, and the first `max_num_points_per_voxel` points of each."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        _, self.ndim, _ = grid_of(vsize_xyz, coors_range_xyz)
        sizes, (low, high) = in_f32(vsize_xyz), in_f32(coors_range_xyz).view(2, -1)
        cells = ((high - low) / sizes + 0.5).floor()  # in f32, as spconv counts them
        self._grid, _, shape = grid_of(sizes.tolist(), [*low.tolist(), *(low + cells.double() * sizes).tolist()])
        if min(max_num_voxels, max_num_points_per_voxel) < 1:
            limits = f"max_num_voxels is {max_num_voxels} and max_num_points_per_voxel is {max_num_points_per_voxel}"
            raise InputError(f"{limits}; expected 1 or more")
        self.grid_size, self.device = list(shape or ())[::-1], torch.device(device)
        self.num_point_features, self.max_num_voxels = num_point_features, int(max_num_voxels)
        self.max_num_points_per_voxel = int(max_num_points_per_voxel)

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The voxels' points, their coordinates and their sizes, and each point's voxel or -1."""
        expect("pc", pc, Tensor)
        if pc.dim() != 2 or pc.shape[1] != self.num_point_features:
            raise InputError(f"pc has the shape {list(pc.shape)}; expected rows of {self.num_point_features} features")
        keep, capacity = self.max_num_points_per_voxel, min(self.max_num_voxels, len(pc))
        points, coords, count, sizes, point_voxel, *_ = voxelize_op(
            pc.detach(), M=capacity, keep=keep, axes=self.ndim, reversed=True, truncate=True, **self._grid
        )
        rows = int(count)
        points, sizes = points[:rows].clone(), sizes[:rows].clone()  # a view would keep all rows
        if empty_mean:
            empty = torch.arange(keep, device=pc.device) >= sizes[:, None]
            points = torch.where(empty[..., None], points.sum(1, keepdim=True) / sizes[:, None, None], points)
        return points, coords[:rows, 1 : 1 + self.ndim].contiguous(), sizes, point_voxel.long()


class Point2VoxelCPU3d(PointToVoxel):
    """Takes an array of cumm's, NumPy's or PyTorch's. Its results have `numpy()`, as cumm's do."""

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Tensor, ...]:  # noqa: ANN401
        return self(on_host(points))

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[Tensor, ...]:  # noqa: ANN401
        return self(on_host(points), empty_mean=True)


class Point2VoxelCPU2d(Point2VoxelCPU3d):
    pass


def on_host(points: Any) -> Tensor:  # noqa: ANN401
    return torch.as_tensor(points.numpy() if hasattr(points, "numpy") else points, device="cpu")


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """Each point's row, or `invalid_value`."""
    spare = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, spare])[pc_voxel_id.to(seg_res_features.device)]
