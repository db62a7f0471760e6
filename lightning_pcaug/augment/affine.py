"""Per-cloud affine maps, which `Compose` can multiply into one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pcaug.augment.base import reset_inherited_flag
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.geometry import multiply
from lightning_pcaug.augment.transform import CoordinateTransform
from lightning_pcaug.ops.packed import apply_affine, scale_and_shift
from lightning_pcaug.structures import Clouds


class AffineMap(NamedTuple):
    """An affine map for each cloud of a batch: `(xyz * scale) @ matrix + translation`.

    `AffineTransform.sample_affine` returns one. A term that is None is omitted.

    Attributes:
        matrix: `[B, 3, 3]` matrices that multiply row vectors.
        translation: `[B, 3]` vectors, in the unit of the coordinates.
        scale: `[B, 3]` factors for each axis, or positive `[B, 1]` factors for all axes.
    """

    matrix: Tensor | None = None
    translation: Tensor | None = None
    scale: Tensor | None = None

    def get_normal_matrix(self) -> Tensor | None:
        """Return the `[B, 3, 3]` linear part, or None if the map leaves normals unchanged."""
        if self.scale is None or self.scale.shape[1] == 1:
            return self.matrix
        if self.matrix is None:
            return self.scale.diag_embed()
        return self.scale[:, :, None] * self.matrix

    def apply(self, clouds: Clouds) -> Tensor:
        """Return the mapped coordinates.

        Args:
            clouds: A dense or packed batch of B clouds.
        """
        xyz = clouds.xyz
        if clouds.offsets is not None:
            if self.matrix is None:
                return scale_and_shift(xyz, clouds.offsets, self.scale, self.translation)
            matrix = self.matrix if self.scale is None else self.scale[:, :, None] * self.matrix
            return apply_affine(xyz, clouds.offsets, matrix, self.translation)
        if self.scale is not None:
            xyz = xyz * self.scale[:, None]
        if self.matrix is not None:
            xyz = multiply(xyz, self.matrix)
        return xyz if self.translation is None else xyz + self.translation[:, None]

    def append(self, second: "AffineMap", dtype: torch.dtype) -> "AffineMap":
        """Return the map that applies this one and then another.

        Args:
            second: The map to apply afterwards.
            dtype: The floating-point type in which the product is computed.
        """
        matrix, translation, scale = (None if term is None else term.to(dtype) for term in self)
        if second.scale is not None:
            if matrix is not None:
                matrix = matrix * second.scale[:, None]
            else:
                scale = second.scale if scale is None else scale * second.scale
            translation = None if translation is None else translation * second.scale
        if second.matrix is not None:
            matrix = second.matrix if matrix is None else _multiply_rows(matrix, second.matrix)
            if translation is not None:
                translation = _multiply_rows(translation[:, None], second.matrix)[:, 0]
        if second.translation is not None:
            translation = second.translation + (0 if translation is None else translation)
        return AffineMap(matrix, translation, scale)


def _multiply_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix` by elementwise products, which autocast and TF32 do not round."""
    return (rows[..., None] * matrix[:, None]).sum(2)


class AffineTransform(CoordinateTransform):
    """The base class of transforms that apply one affine map to each cloud.

    A subclass overrides `sample_affine`, and then handles dense and packed batches and updates
    normals. On a packed batch, `Compose` multiplies consecutive maps into one where it can.

    Args:
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Attributes:
        reads_coordinates: Whether `sample_affine` depends on the values of the coordinates. A
            class that overrides that method may set this to False for speed. `Compose` then passes
            it clouds to which earlier maps have not been applied yet.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> class Flatten(pcaug.AffineTransform):
        ...     def sample_affine(self, clouds, rng):
        ...         scale = clouds.xyz.new_ones(clouds.batch_size, 3)
        ...         scale[:, clouds.up_index] = 0.5
        ...         return pcaug.AffineMap(scale=scale)
        >>> Flatten()(torch.tensor([[2.0, 2.0, 2.0]]))
        tensor([[2., 1., 2.]])
    """

    reads_coordinates = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        reset_inherited_flag(cls, "reads_coordinates", "sample_affine")

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        """Return the `AffineMap` of each cloud.

        Args:
            clouds: The input, dense or packed. The map must not depend on its fields, or on
                channels after xyz.
            rng: The `torch.Generator` to draw from, or None for torch's global one.
        """
        raise NotImplementedError(f"{type(self).__name__} must override sample_affine")

    def compute_coordinates(self, clouds: Clouds, rng: Rng) -> tuple[Tensor, Tensor | None]:
        affine = call_sample_affine(self, clouds, rng)
        return affine.apply(clouds), affine.get_normal_matrix()


def call_sample_affine(transform: AffineTransform, clouds: Clouds, rng: Rng) -> AffineMap:
    """Return the validated result of `transform.sample_affine`."""
    affine, size = transform.sample_affine(clouds, rng), clouds.batch_size
    name = type(transform).__name__
    if not isinstance(affine, AffineMap):
        raise TypeError(f"{name}.sample_affine must return AffineMap, got {type(affine).__name__}")
    valid_shapes: tuple[list[tuple[int, ...]], ...]
    valid_shapes = [(size, 3, 3)], [(size, 3)], [(size, 3), (size, 1)]
    for term, values, shapes in zip(affine._fields, affine, valid_shapes, strict=True):
        if values is not None and values.shape not in shapes:
            raise ValueError(
                f"{name}.sample_affine must return a {term} of shape {list(shapes[0])}, "
                f"got {list(values.shape)}"
            )
    return affine
