"""`Shapes`, which a datamodule's `load_shapes` returns: its validation and its label counts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_pcaug.data.preprocessing.settings import Preprocessing
from lightning_pcaug.names import format_names

# The relative error that is allowed in a cloud's radius and centre.
_TOLERANCE = 0.01


class Shapes(NamedTuple):
    """All S shapes of a data set as arrays, which `PointCloudDataModule.load_shapes` returns.

    Only the first three fields are required.

    Attributes:
        points: `[S, N, C]` float32, with xyz first and y up, centred and scaled to radius 1. The
            array may be memory-mapped.
        labels: `[S]` int64 indices into the class names; or `[S, K]` float32 targets, for a
            multi-label or regression task; or `[S, 0]` for shapes without labels.
        is_test: `[S]` bool, true for the test split.
        is_validation: `[S]` bool, true for the validation split, if the data set has its own.
        ids: `[S]` uint64 hashes of each shape's source, independent of the points sampled. Without
            them, the validation split is drawn by each shape's index.
        sources: The origin of each shape, such as its path, for error messages.
        parts: For segmentation, `[S, N]` integer part labels, with -1 for unlabelled points.
        file_labels: For each shape, a JSON summary of the part labels of all points in its file.
        sizes: `[S, 2]`, the radius and the point count of each shape's file; NaN for a mesh.
        fingerprints: `[S]` records that identify copies of a shape whose coordinates were rounded.
        groups: `[S]` integers or strings, such as each shape's site. No group is in two splits.
    """

    points: np.ndarray
    labels: np.ndarray
    is_test: np.ndarray
    is_validation: np.ndarray | None = None
    ids: np.ndarray | None = None
    sources: Sequence[object] | None = None
    parts: np.ndarray | None = None
    file_labels: Sequence[str] | None = None
    sizes: np.ndarray | None = None
    fingerprints: np.ndarray | None = None
    groups: np.ndarray | None = None

    @property
    def has_classes(self) -> bool:
        """Whether the labels are class indices."""
        return self.labels.ndim == 1

    @property
    def has_labels(self) -> bool:
        """Whether there are class indices, targets or part labels."""
        return self.labels.size > 0 or self.parts is not None

    @property
    def has_validation(self) -> bool:
        """Whether the data set has its own validation split."""
        return self.is_validation is not None and bool(self.is_validation.any())

    @property
    def is_training(self) -> np.ndarray:
        """`[S]` bool, true for the shapes that are marked for neither test nor validation."""
        return ~(self.is_test if self.is_validation is None else self.is_test | self.is_validation)

    @property
    def strata(self) -> np.ndarray:
        """`[S]`, the values that splits are stratified by: the class indices, or else all 0."""
        return self.labels if self.has_classes else np.zeros(len(self.labels), np.int64)

    def format_sources(self, rows: np.ndarray) -> str:
        """Return the origins of the first few of some shapes, as text for an error message.

        Args:
            rows: The indices of the shapes.
        """
        sources = self.sources
        return format_names(f"shape {row}" if sources is None else sources[row] for row in rows)

    def take(self, rows: np.ndarray) -> "Shapes":
        """Return a subset of the shapes. Selecting all of them in order copies nothing.

        Args:
            rows: The indices of the shapes.
        """
        if np.array_equal(rows, np.arange(len(self.labels))):
            return self
        return Shapes(*(_take_rows(field, rows) for field in _drop_stale_fields(self)))


def validate_shapes(shapes: object, class_names: Sequence[str] | None, method_name: str) -> Shapes:
    """Check the result of a `load_shapes` against `Shapes`, and return it with those dtypes."""

    def build_error(requirement: str, actual: object) -> ValueError:
        if isinstance(actual, np.ndarray):
            actual = f"{actual.dtype} {list(actual.shape)}"
        return ValueError(f"{method_name} must return {requirement}, got {actual}")

    if not isinstance(shapes, Shapes):
        raise build_error("a Shapes(points, labels, is_test)", type(shapes).__name__)
    points, labels = np.asarray(shapes.points), np.asarray(shapes.labels)
    if points.ndim != 3 or points.shape[2] < 3 or points.dtype.kind != "f" or points.size == 0:
        raise build_error("Shapes.points as a non-empty [S, N, C] float array with C >= 3", points)
    shape_count = len(points)
    if labels.dtype.kind in "iu" and labels.shape in ((shape_count,), (shape_count, 1)):
        labels = labels.reshape(-1).astype(np.int64)
        if class_names is not None and not 0 <= labels.min() <= labels.max() < len(class_names):
            raise build_error(
                f"Shapes.labels from 0 to {len(class_names) - 1}, the indices of class_names",
                f"{labels.min()} to {labels.max()}",
            )
    elif labels.dtype.kind in "fiub" and labels.ndim == 2 and len(labels) == shape_count:
        labels = labels.astype(np.float32)
        if class_names is not None and len(class_names) != labels.shape[1]:
            raise build_error(
                f"Shapes.labels with {len(class_names)} columns, one for each of class_names",
                labels,
            )
    else:
        raise build_error(
            f"Shapes.labels as [{shape_count}] class indices or [{shape_count}, K] floats", labels
        )
    shapes = _drop_stale_fields(
        shapes._replace(points=points.astype(np.float32, copy=False), labels=labels)
    )
    arrays: dict[str, Any] = {}
    for name, kinds, type_name, dimensions in (
        ("is_test", "b", "bool", (shape_count,)),
        ("is_validation", "b", "bool", (shape_count,)),
        ("ids", "iu", "uint64", (shape_count,)),
        ("groups", "iuU", "integer or string", (shape_count,)),
        ("parts", "iu", "integer", points.shape[:2]),
    ):
        if getattr(shapes, name) is not None or name == "is_test":
            array = np.asarray(getattr(shapes, name))
            if array.dtype.kind not in kinds or array.shape != dimensions:
                raise build_error(f"Shapes.{name} as a {list(dimensions)} {type_name} array", array)
            arrays[name] = array.astype(np.uint64) if name == "ids" else array
    return shapes._replace(**arrays)


def find_category_parts(
    shapes: Shapes, class_names: Sequence[str] | None, part_names: Sequence[str] | None
) -> list[list[int]]:
    """Return the part indices of each class. Without `class_names`, all shapes form one class."""
    assert shapes.parts is not None
    names = class_names or ["shape"]
    categories = shapes.strata if class_names else np.zeros(len(shapes.parts))
    distinct = [np.unique(shapes.parts[categories == index]) for index in range(len(names))]
    category_parts = [parts[parts >= 0].tolist() for parts in distinct]
    if empty := [name for name, parts in zip(names, category_parts, strict=True) if not parts]:
        raise ValueError(f"no point has a part label in the class(es) {format_names(empty)}")
    highest = max(map(max, category_parts))
    if part_names is not None and highest >= len(part_names):
        raise ValueError(
            f"Shapes.parts must be -1 or indices of the {len(part_names)} part_names, got {highest}"
        )
    return category_parts


def compute_class_weights(shapes: Shapes, rows: np.ndarray, class_count: int) -> list[float]:
    """Return a weight for each class of the shapes at `rows`, or of their points' parts.

    The weights average 1 over the labels. A class that does not occur has the weight 1.
    """
    if shapes.parts is None:
        counts = np.bincount(shapes.labels[rows], minlength=class_count)
    else:
        counts = np.zeros(class_count, dtype=np.int64)
        for row in rows:
            parts = shapes.parts[row]
            counts += np.bincount(parts[parts >= 0], minlength=class_count)
    mean_count = int(counts.sum()) / max(1, int(np.count_nonzero(counts)))
    return [mean_count / count if count else 1.0 for count in counts.tolist()]


def describe_preprocessing_mismatch(clouds: np.ndarray, settings: Preprocessing) -> str | None:
    """Return how `[S, P, C]` clouds differ in size, scale or centre from prepared files."""
    if clouds.shape[1:] != settings.cloud_shape:
        return f"gives clouds of shape {clouds.shape[1:]}, not {settings.cloud_shape}"
    xyz = clouds[:: 1 + len(clouds) // 1000, : settings.num_points, :3]
    radii = np.linalg.norm(xyz, axis=2).max(axis=1)
    if settings.normalise and (np.abs(radii - 1) > _TOLERANCE).any():
        return "gives clouds that are not scaled to the unit ball"
    if (np.linalg.norm(xyz.mean(axis=1), axis=1) > _TOLERANCE * radii).any():
        return "gives clouds that are not centred on their mean"
    return None


def _drop_stale_fields(shapes: Shapes) -> Shapes:
    """Remove the optional fields that a subclass did not update when it selected rows."""
    stale_fields: dict[str, Any] = {
        name: None
        for name in ("ids", "sources", "file_labels", "sizes", "fingerprints")
        if (field := getattr(shapes, name)) is not None and len(field) != len(shapes.labels)
    }
    return shapes._replace(**stale_fields)


def _take_rows(field: Any, rows: np.ndarray) -> Any:
    if field is None:
        return None
    return field[rows] if isinstance(field, np.ndarray) else [field[row] for row in rows]
