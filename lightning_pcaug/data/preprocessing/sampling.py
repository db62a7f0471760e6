"""Surface sampling and farthest-point sampling."""

from functools import lru_cache

import numpy as np
import torch

from lightning_pcaug.data.geometry import Geometry, check_faces, compute_bounds, iterate_blocks
from lightning_pcaug.ops import farthest_point_sample

# Surface points drawn for each one kept. Neighbour spacing then varies by 0.14, against 0.53
# at random and 0.11 in ModelNet's published points.
OVERSAMPLING = 3
# Candidates per sample: above the first number, a grid reduces them to at least the second.
_MAX_CANDIDATES, _GRID_CANDIDATES = 64, 8
# Farthest-point sampling takes quadratic time, so larger samples are split into regions.
_MAX_SAMPLES_PER_REGION = 8192
_MAX_GRID_RESOLUTION = 1 << 20


def sample_surface(
    mesh: Geometry, count: int, seed: int, stratified: bool, normals: bool
) -> Geometry:
    """Return ``count`` points by area, with their faces' normals and interpolated features.

    Each has the part of its nearest corner.
    """
    vertices, faces = mesh.vertices, mesh.faces
    if faces is None or len(faces) == 0:
        raise ValueError("has no faces")
    check_faces(faces, len(vertices))
    areas, edges = np.empty(len(faces)), 0.0
    for block in iterate_blocks(len(faces)):
        corner, second, third = _gather_corners(vertices, faces[block])
        edge = second - corner
        areas[block] = np.sqrt(np.square(_compute_cross_product(edge, third - corner)).sum(axis=0))
        edges += np.square(edge).sum()
    areas.cumsum(out=areas)
    # Rounding leaves collinear triangles a tiny area, so compare with their edges.
    if not areas[-1] > 1e-7 * edges:
        raise ValueError("has zero area")
    area_fraction, a, b = _draw_surface_samples(count, seed, stratified)
    sampled_faces = faces.take(areas.searchsorted(area_fraction * areas[-1]), axis=0)

    def interpolate_corners(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        corner, edge_a, edge_b = _gather_corners(values, sampled_faces)
        edge_a -= corner
        edge_b -= corner
        return (corner + a * edge_a + b * edge_b).T, edge_a, edge_b

    points, edge_a, edge_b = interpolate_corners(vertices)
    parts = None
    if mesh.parts is not None:
        corner = np.argmax([1 - a - b, a, b], axis=0)
        parts = mesh.parts[sampled_faces[np.arange(count), corner]]
    return Geometry(
        points,
        normals=_compute_cross_product(edge_a, edge_b).T if normals else None,
        features=None if mesh.features is None else interpolate_corners(mesh.features)[0],
        parts=parts,
    )


def select_farthest_rows(points: np.ndarray, count: int) -> np.ndarray:
    """Return up to ``count`` rows of ``[V, 3]`` points, of which any prefix is evenly spread."""
    if len(points) <= _MAX_CANDIDATES * count:
        return _sample_by_region(points, min(count, len(points)))
    rows = _subsample_on_grid(points, count)
    return rows[_sample_by_region(points[rows], min(count, len(rows)))]


def select_farthest_rows_batched(clouds: np.ndarray, count: int) -> np.ndarray:
    """Return `select_farthest_rows` of each of ``[S, V, 3]`` clouds, with ``count`` at most V."""
    if count > _MAX_SAMPLES_PER_REGION or clouds.shape[1] > _MAX_CANDIDATES * count:
        return np.stack([np.resize(select_farthest_rows(cloud, count), count) for cloud in clouds])
    return _sample_farthest(clouds, count)


def prefix_covers_shape(points: np.ndarray, count: int) -> bool:
    """Return whether the first ``count`` points span the shape, which a scan's do not."""
    (low, high), (first_low, first_high) = compute_bounds(points), compute_bounds(points[:count])
    return bool((first_high - first_low >= 0.6 * (high - low)).all())


def _gather_corners(
    values: np.ndarray, faces: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ``[K, F]`` values at each corner of ``[F, 3]`` faces, with the long axis last."""
    if values.flags.f_contiguous:
        gathered = values.T.take(faces.T, axis=1)
    else:
        gathered = np.ascontiguousarray(values.take(faces.T, axis=0).transpose(2, 0, 1))
    return gathered[:, 0], gathered[:, 1], gathered[:, 2]


def _compute_cross_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.array([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))])


@lru_cache(maxsize=2)
def _draw_surface_samples(
    count: int, seed: int, stratified: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each point's fraction of the cumulative area, and its barycentric coordinates."""
    area_fraction, a, b = np.random.default_rng(seed).random((3, count))
    if stratified:  # Each face then gets its expected count, to within two points.
        area_fraction = (np.arange(count) + area_fraction) / count
    is_outside = a + b > 1
    return area_fraction, np.where(is_outside, 1 - a, a), np.where(is_outside, 1 - b, b)


def _sample_farthest(clouds: np.ndarray, count: int) -> np.ndarray:
    planes = np.array(clouds.transpose(0, 2, 1), dtype=np.float64, order="C")
    # The kernel works in float32, which is too coarse for uncentred survey coordinates.
    planes -= planes.mean(axis=2, keepdims=True)
    squares = np.einsum("sij,sij->sj", planes, planes)
    planes *= (squares.max(axis=1)[:, None, None] + np.finfo(float).tiny) ** -0.5
    # Starting at the outermost point makes the sample independent of the stored order.
    start = squares.argmax(axis=1)
    start[_find_farthest_ordered(planes[:, :, :64])] = 0
    points = np.stack(list(planes.transpose(1, 0, 2)), axis=2, dtype=np.float32)
    return farthest_point_sample(torch.from_numpy(points), count, torch.from_numpy(start)).numpy()


def _find_farthest_ordered(planes: np.ndarray) -> np.ndarray:
    """Return the indices of the ``[S, 3, V]`` clouds that are stored in farthest-point order."""
    ordered = np.arange(len(planes))
    nearest = np.full((len(planes), planes.shape[2]), np.inf)
    for index in range(min(4, planes.shape[2] - 1)):
        offsets = planes[ordered] - planes[ordered, :, index, None]
        nearest = np.minimum(nearest, np.einsum("sij,sij->sj", offsets, offsets))
        is_next = nearest.argmax(axis=1) == index + 1
        ordered, nearest = ordered[is_next], nearest[is_next]
        if len(ordered) == 0:
            break
    return ordered


def _sample_by_region(points: np.ndarray, count: int) -> np.ndarray:
    if count <= _MAX_SAMPLES_PER_REGION:
        return _sample_farthest(points[None], count)[0]
    low, high = compute_bounds(points)
    half = len(points) // 2
    lower, upper = np.split(points[:, (high - low).argmax()].argpartition(half), [half])
    rows = np.empty(count, dtype=np.int64)
    # Interleaving keeps every prefix spread over both halves.
    rows[0::2] = upper[_sample_by_region(points[upper], count - count // 2)]
    rows[1::2] = lower[_sample_by_region(points[lower], count // 2)]
    return rows


def _subsample_on_grid(points: np.ndarray, count: int) -> np.ndarray:
    """Return one row for each occupied grid cell. A random subset would miss sparse regions."""
    low, high = compute_bounds(points)
    side, min_cell_count = (high - low).max() or 1.0, _GRID_CANDIDATES * count

    def find_first_in_cells(subset: np.ndarray, resolution: int) -> np.ndarray:
        x, y, z = ((subset - low) * (resolution / side)).astype(np.int64).T
        keys = (x << 42) | (y << 21) | z
        # A scan stays in a cell for many rows, and sorting is the slow part.
        entries = np.flatnonzero(np.diff(keys, prepend=-1))
        return entries[np.unique(keys[entries], return_index=True)[1]]

    subsample = points[:: len(points) // (_MAX_CANDIDATES * count)]
    resolution = round(min_cell_count ** (1 / 3))
    while (
        resolution < _MAX_GRID_RESOLUTION
        and (occupied_count := len(find_first_in_cells(subsample, resolution))) < min_cell_count
    ):
        resolution = min(
            _MAX_GRID_RESOLUTION,
            1 + int(resolution * 1.1 * (min_cell_count / occupied_count) ** 0.4),
        )
    rows = np.concatenate(
        [b.start + find_first_in_cells(points[b], resolution) for b in iterate_blocks(len(points))]
    )
    return rows[find_first_in_cells(points[rows], resolution)]
