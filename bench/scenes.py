"""Voxel scenes for the benchmarks, as int32 rows of (batch, x, y, z)."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Voxels = NDArray[np.int32]


def distinct(points: NDArray[np.float64], batch: int = 0) -> Voxels:
    """The voxels that hold the points, in order of first appearance."""
    cells = np.floor(points).astype(np.int32)
    first = np.sort(np.unique(cells, axis=0, return_index=True)[1])
    return np.insert(cells[first], 0, batch, axis=1)


def sphere(size: int) -> Voxels:
    """The voxels of a size³ grid from size/2 - 1.25 to size/2 away from its middle, x-major."""
    square = (np.arange(size, dtype=np.float32) + 0.5 - size / 2) ** 2
    distance = square[:, None, None] + square[None, :, None] + square[None, None, :]
    shell = (distance >= (size / 2 - 1.25) ** 2) & (distance <= (size / 2) ** 2)
    return np.insert(np.argwhere(shell).astype(np.int32), 0, 0, axis=1)


def sweep(batch: int, voxel: float) -> Voxels:
    """A 64-beam LiDAR two metres above flat ground, in a ring of uneven walls."""
    rng = np.random.default_rng(batch)
    pitch, yaw = np.meshgrid(np.linspace(-0.25, 0.04, 64), np.linspace(0, 2 * np.pi, 2650), indexing="ij")
    wall = rng.uniform(15, 70, 41)[(yaw / (2 * np.pi) * 40).astype(int)]
    reach = np.minimum(wall, 2 / np.tan(np.maximum(-pitch, 1e-3))) + rng.normal(0, 0.05, yaw.shape)
    points = np.stack([reach * np.cos(yaw), reach * np.sin(yaw), reach * np.tan(pitch)], axis=-1)
    return distinct(points.reshape(-1, 3) / voxel, batch)


def room(batch: int) -> Voxels:
    """Points scattered over a floor and two walls, in no order."""
    rng = np.random.default_rng(batch)
    points = rng.uniform(0, 110, (50000, 3))
    points[np.arange(len(points)), rng.integers(3, size=len(points))] = rng.normal(0.5, 0.4, len(points))
    return distinct(points, batch)


def load(name: str, scans: Path | None) -> Voxels:
    """A scene from `scans`, an .npz of real ones, or else a made-up one of the same kind."""
    if name.startswith("sphere"):
        return sphere(int(name.removeprefix("sphere")))
    if scans:
        return np.asarray(np.load(scans)[name], dtype=np.int32)
    if name == "room_x10":
        return np.concatenate([room(batch) for batch in range(10)])
    if name == "lidar_x2":
        return np.concatenate([sweep(batch, 0.1) for batch in range(2)])
    return sweep(0, 0.8 if name == "lidar_stride8" else 0.1)
