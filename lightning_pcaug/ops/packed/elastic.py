"""Elastic distortion: displacement by the trilinear interpolant of a lattice of smoothed noise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.ops.native import extension, launch
from lightning_pcaug.ops.packed.backend import Rng, can_use_kernel
from lightning_pcaug.ops.packed.indexing import get_offsets, repeat_per_point
from lightning_pcaug.ops.packed.values import add_noise, get_bounds

# Noise and two smoothing buffers of this many nodes take 2.4 GB.
MAX_NODE_COUNT = 2**26


class Lattices(NamedTuple):
    """One lattice of standard normal 3-vectors for each cloud, before smoothing.

    Attributes:
        noise: float32 `[nodes, 3]`: the lattices one after another, each in row-major order.
        node_offsets: `[B + 1]` offsets of the lattices in `noise`.
        shapes: int64 `[B, 3]` node counts along x, y and z.
        max_shape: The maximum of `shapes` over clouds.
        origins: `[B, 3]` positions of the first nodes.
        spacing: The distance between neighbouring nodes.
    """

    noise: Tensor
    node_offsets: Tensor
    shapes: Tensor
    max_shape: tuple[int, ...]
    origins: Tensor
    spacing: float


def sample_lattices(xyz: Tensor, offsets: Tensor, spacing: float, rng: Rng) -> Lattices:
    """Draw lattices that start one node below each cloud's minimum and cover its maximum."""
    low, high = get_bounds(xyz.detach(), offsets)
    shapes = ((high - low) / spacing).floor() + 3
    host_shapes = shapes.tolist()
    node_count = sum(map(math.prod, host_shapes))
    if not math.isfinite(node_count):
        raise ValueError("elastic distortion needs finite coordinates: remove NaN and inf points")
    max_shape = tuple(int(max(lengths)) for lengths in zip(*host_shapes, strict=True))
    if math.prod(max_shape) * len(host_shapes) > MAX_NODE_COUNT:
        raise ValueError(
            f"spacing={spacing} needs {len(host_shapes)} lattices of up to {list(max_shape)} "
            f"nodes, over the limit of {MAX_NODE_COUNT:,} in all: increase the spacing, or crop "
            "the clouds first"
        )
    shapes = shapes.long()
    node_offsets = get_offsets(shapes.prod(1))
    zeros = xyz.new_zeros((int(node_count), 3), dtype=torch.float32)
    noise = add_noise(zeros, node_offsets, 1.0, rng)
    return Lattices(noise, node_offsets, shapes, max_shape, low - spacing, spacing)


def displace_points(
    xyz: Tensor, normals: Tensor | None, offsets: Tensor, lattices: Lattices, magnitude: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Smooth `lattices`, and add `magnitude` times their interpolant to `xyz`.

    `magnitude` is float32 `[B]`. Float32 `normals`, if given, are multiplied by the cofactor
    matrix of the map's Jacobian, and normalised.
    """
    noise, node_offsets, shapes, _, origins, spacing = lattices
    if can_use_kernel(xyz, normals):
        result = xyz.new_empty(xyz.shape)
        new_normals = None if normals is None else normals.new_empty(normals.shape)
        lattice = (noise, node_offsets, shapes, origins, spacing, magnitude)
        launch(extension.displace, xyz, normals, offsets, *lattice, result, new_normals)
        return result, new_normals

    # The padded lattices form one volume, stacked along x, so that one call samples all clouds.
    volume = _smooth_lattices(lattices, magnitude).transpose(0, 1).flatten(1, 2)
    first_nodes = torch.arange(len(shapes), device=xyz.device)[:, None] * lattices.max_shape[0]
    origins = origins.sub(F.pad(first_nodes, (0, 2)).to(xyz.dtype), alpha=spacing)
    positions = (xyz - repeat_per_point(origins, offsets, len(xyz))).float() / spacing
    if normals is None:
        return xyz + _interpolate_volumes(volume[None], positions[None])[0].T, None

    # Along an axis, the interpolant's derivative is the difference across the point's cell.
    identity = torch.eye(3, dtype=torch.float32, device=xyz.device)
    differences = torch.stack([volume.roll(-1, axis) for axis in (1, 2, 3)]) - volume
    jacobians = identity[..., None, None, None].add(differences, alpha=1 / spacing)
    is_differentiated = F.pad(identity, (0, 0, 1, 0)).bool()[:, None]
    positions = positions.floor().where(is_differentiated, positions)
    displacement, u, v, w = _interpolate_volumes(torch.cat([volume[None], jacobians]), positions)
    x, y, z = normals.T
    directions = torch.linalg.cross(v, (w * x).addcmul(u, z, value=-1), dim=0)
    directions = directions.addcmul(torch.linalg.cross(w, u, dim=0), y)
    return xyz + displacement.T, F.normalize(directions, dim=0).T.contiguous()


def _smooth_lattices(lattices: Lattices, magnitude: Tensor) -> Tensor:
    """Return `[B, 3, X, Y, Z]` displacements: two zero-padded 3-tap means along each axis."""
    nodes = torch.arange(max(lattices.max_shape), device=magnitude.device)
    is_inside = nodes < lattices.shapes[:, :, None]
    x, y, z = (is_inside[:, axis, :length] for axis, length in enumerate(lattices.max_shape))
    mask = (x[:, :, None, None] & y[:, None, :, None] & z[:, None, None, :])[..., None]
    padded = lattices.noise.new_zeros(*mask.shape[:-1], 3).masked_scatter_(mask, lattices.noise)
    field, mask = padded.movedim(4, 1).contiguous(), mask.movedim(4, 1)
    field = F.avg_pool3d(field, 3, stride=1, padding=1) * mask
    return F.avg_pool3d(field, 3, stride=1, padding=1) * magnitude.view(-1, 1, 1, 1, 1)


def _interpolate_volumes(volumes: Tensor, positions: Tensor) -> Tensor:
    """Sample `[K, 3, X, Y, Z]` `volumes` at `[K, T, 3]` node coordinates, giving `[K, 3, T]`."""
    # grid_sample takes coordinates from -1 to 1, the first of which indexes the last axis.
    steps = torch.tensor([2 / (length - 1) for length in volumes.shape[2:]], dtype=torch.float32)
    grid = positions.new_full((), -1).addcmul(
        positions, steps.to(positions.device, non_blocking=True)
    )
    grid = grid[:, None, None]
    return F.grid_sample(volumes.permute(0, 1, 4, 3, 2), grid, align_corners=True)[:, :, 0, 0]
