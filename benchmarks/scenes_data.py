"""Inputs of the scene benchmark, as Pointcept dicts of NumPy arrays."""

from pathlib import Path

import laspy
import numpy as np

Scene = dict[str, np.ndarray]


def generate_room(point_count: int, seed: int) -> Scene:
    """Return a synthetic room: a floor, four walls and furniture, sampled evenly by area.

    The room grows with `point_count`, to keep about the density of a ScanNet mesh.
    """
    rng = np.random.default_rng(seed)
    side = 5.0 * (point_count / 200_000) ** 0.5
    size = np.array([*(side * rng.uniform(0.8, 1.25, 2)), min(rng.uniform(2.4, 3.0), side)])
    box_count = max(round(side**2 * 0.6), 2)
    sizes = np.minimum(rng.uniform(0.3, 1.3, (box_count, 3)), size / 2)
    corners = rng.uniform(0, size - sizes) * [1, 1, 0]
    sizes, corners = np.vstack([size, sizes]), np.vstack([np.zeros(3), corners])

    # areas[box, axis, side]. The room has no ceiling, and furniture has no underside.
    areas = np.repeat((sizes.prod(1, keepdims=True) / sizes)[..., None], 2, 2)
    areas[0, 2, 1] = areas[1:, 2, 0] = 0
    faces = rng.choice(areas.size, point_count, p=areas.ravel() / areas.sum())
    box, axis, side_index = np.unravel_index(faces, areas.shape)
    rows, position = np.arange(point_count), rng.random((point_count, 3))
    position[rows, axis] = side_index
    normal = np.zeros((point_count, 3))
    normal[rows, axis] = (2 * side_index - 1) * np.where(box == 0, -1, 1)
    coord = corners[box] + position * sizes[box] + rng.normal(0, 0.003, position.shape)
    color = rng.uniform(30, 225, (len(sizes), 3))[box] + rng.uniform(-20, 20, position.shape)
    # Scanned meshes store nearby vertices together.
    order = np.lexsort(np.floor(coord / 0.25).T)
    return {
        "coord": coord[order].astype(np.float32),
        "color": color[order].round().astype(np.float32),
        "normal": normal[order].astype(np.float32),
        "segment": (box[order] % 20).astype(np.int32),
        "instance": (box[order] - 1).astype(np.int32),
    }


def generate_sweep(seed: int) -> Scene:
    """Return a synthetic sweep of 64 beams that hit the ground or obstacles around the sensor."""
    rng = np.random.default_rng(seed)
    inclination = np.radians(np.linspace(2, -24.5, 64)).repeat(1920)
    azimuth = np.tile(np.linspace(-np.pi, np.pi, 1920, endpoint=False), 64)
    obstacle = np.tile(np.arange(1920) // 32, 64)
    obstacle_distance = rng.uniform(5, 50, 60)[obstacle]
    distance = np.minimum(obstacle_distance, 1.73 / np.maximum(-np.tan(inclination), 1e-6))
    directions = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(inclination)], 1)
    return {
        "coord": (directions * distance[:, None]).astype(np.float32),
        "strength": rng.random((len(distance), 1), np.float32),
        "segment": np.where(distance < obstacle_distance, 9, obstacle % 20).astype(np.int32),
    }


def read_sweep(path: Path) -> Scene:
    """Return a LAS or LAZ sweep that has the sensor at the origin."""
    data = laspy.read(path)
    return {
        "coord": np.ascontiguousarray(data.xyz, np.float32),
        "strength": np.asarray(data.intensity, np.float32)[:, None] / 100,
        "segment": np.asarray(data.classification, np.int32),
    }
