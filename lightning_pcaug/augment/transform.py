"""The base classes of transforms."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_pcaug.augment.base import (
    Augmentation,
    accepts_clouds,
    apply_augmentation,
    apply_dense,
    reject_pyg_transform,
    supports_packed,
    validate_clouds,
)
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.normals import move_points
from lightning_pcaug.structures import Clouds
from lightning_pcaug.structures.adapters import Batch


class Transform(Augmentation):
    """The base class of transforms, which change each cloud without changing its label.

    A call takes one cloud or a batch, and returns the same type: see `forward`. Each cloud gets its
    own random parameters, and the input is not modified.

    A subclass overrides `move` to change coordinates. It overrides `transform` instead to drop or
    reorder points, or to read or change fields.

    Args:
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> class Mirror(pcaug.Transform):
        ...     def move(self, xyz, rng):
        ...         matrix = torch.diag(xyz.new_tensor([-1, 1, 1])).expand(len(xyz), 3, 3)
        ...         return xyz @ matrix, matrix
        >>> Mirror()(torch.tensor([[1.0, 2.0, 3.0]]))
        tensor([[-1.,  2.,  3.]])
    """

    def __init__(self, normals: bool | None = None) -> None:
        super().__init__()
        self.normals = normals

    @accepts_clouds
    def forward[Input: Batch](self, points: Input, rng: Rng = None) -> Input:
        """Return the transformed clouds, in the type of `points`.

        Args:
            points: An `[N, C]` or `[B, N, C]` tensor or NumPy array with xyz first, a jagged
                tensor, `Clouds`, a Pointcept dict, or a PyG `Data` or `Batch`.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
        """
        clouds, restore = (
            (points, None) if isinstance(points, Clouds) else self.convert_input(points)
        )
        result: Any
        if clouds.offsets is None or getattr(self.transform, "supports_packed", False):
            result = validate_clouds(self.transform(clouds, rng), self.transform, clouds)
        else:
            result = apply_dense(lambda dense: Transform.forward(self, dense, rng), clouds)
        return result if restore is None else restore(result)

    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        """Return the transformed `Clouds`. By default this calls `move`.

        Args:
            clouds: The input. It is dense, unless the override is decorated with `supports_packed`.
            rng: The `torch.Generator` to draw from, or None for torch's global one.
        """
        # The copy protects the caller's batch from a `move` that works in place.
        xyz = clouds.xyz.clone()
        result = self.move(xyz, rng)
        _validate_move(result, list(xyz.shape), type(self).__name__)
        return move_points(clouds, *result, self.normals)

    def move(self, xyz: Tensor, rng: Rng) -> tuple[Tensor, Tensor | None]:
        """Return `(xyz, matrix)`: new coordinates, and the linear map that updates normals.

        `matrix` is the linear part of the movement, for row vectors: `[B, 3, 3]`, or `[B, N, 3, 3]`
        for one per point. `matrix=None` leaves normals unchanged.

        Args:
            xyz: A copy of the `[B, N, 3]` coordinates. The new ones must have the same shape.
            rng: The `torch.Generator` to draw from, or None for torch's global one.
        """
        raise NotImplementedError(f"{type(self).__name__} must override move or transform")


def _validate_move(result: Any, shape: list[int], class_name: str) -> None:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(
            f"{class_name}.move must return (xyz, matrix), got {type(result).__name__}; "
            "matrix=None leaves normals unchanged"
        )
    xyz, matrix = result
    if list(xyz.shape) != shape:
        raise ValueError(
            f"{class_name}.move must return xyz of shape {shape}, got {list(xyz.shape)}: "
            "override transform to drop or add points"
        )
    if matrix is not None and (matrix.ndim not in (3, 4) or matrix.shape[-2:] != (3, 3)):
        raise ValueError(
            f"{class_name}.move must return a [B, 3, 3] or [B, N, 3, 3] matrix, or None, "
            f"got {list(matrix.shape)}"
        )


class CoordinateTransform(Transform):
    """The base class of transforms that move the points of a whole packed batch in one call.

    A subclass overrides `compute_coordinates`. `Transform.move` is simpler, but is called once per
    cloud if the clouds differ in size.

    Args:
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> class SubtractMean(pcaug.CoordinateTransform):
        ...     def compute_coordinates(self, clouds, rng):
        ...         means = clouds.layout.mean(clouds.xyz)
        ...         return clouds.xyz - clouds.layout.expand(means), None
        >>> points = torch.tensor([[1.0, 0, 0], [3, 0, 0], [7, 0, 0]])
        >>> SubtractMean()(pcaug.Clouds(points, offsets=[0, 2, 3])).points[:, 0]
        tensor([-1.,  1.,  0.])
    """

    def compute_coordinates(self, clouds: Clouds, rng: Rng) -> tuple[Tensor, Tensor | None]:
        """Return `(xyz, matrix)` as `Transform.move` does, with `xyz` shaped as `clouds.xyz`.

        A per-point `matrix` of packed clouds is `[1, T, 3, 3]`.

        Args:
            clouds: The input, dense or packed.
            rng: The `torch.Generator` to draw from, or None for torch's global one.
        """
        raise NotImplementedError(f"{type(self).__name__} must override compute_coordinates")

    def move(self, xyz: Tensor, rng: Rng) -> tuple[Tensor, Tensor | None]:
        return self.compute_coordinates(Clouds(xyz), rng)

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        if type(self).move is not CoordinateTransform.move:
            return apply_dense(lambda dense: Transform.transform(self, dense, rng), clouds)
        return move_points(clouds, *self.compute_coordinates(clouds, rng), self.normals)


class OrderPreserving(Transform):
    """Wraps a function of points, and declares that it returns them in the same order.

    `Compose` rejects an undeclared function if the input has per-point fields, since the function
    could reorder points without them. With this wrapper the fields are passed on unchanged, normals
    included.

    Args:
        function: A function or an `nn.Module` from a `[B, N, C]` tensor to one with the same points
            in the same order.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> clamp = pcaug.OrderPreserving(lambda points: points.clamp(-1, 1))
        >>> clamp({"coord": torch.tensor([[0.0, 2.0, -3.0]]), "segment": torch.tensor([7])})
        {'coord': tensor([[ 0.,  1., -1.]]), 'segment': tensor([7])}
    """

    def __init__(self, function: nn.Module | Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        reject_pyg_transform(function)
        self.function = function

    @property
    def capture_safe(self) -> bool:
        return isinstance(self.function, nn.Module)

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        return apply_augmentation(self.function, clouds, rng, preserves_point_order=True)
