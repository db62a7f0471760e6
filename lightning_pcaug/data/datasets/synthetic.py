"""Built-in shapes that need no download."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightning_pcaug.data.datasets.built_in import BuiltInDataModule
from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.preprocessing import prepare_cloud
from lightning_pcaug.data.shapes import Shapes

_PARTS = {
    "box": ("sides", "ends"),
    "chair": ("seat", "back", "legs"),
    "cone": ("side", "base"),
    "cylinder": ("side", "ends"),
    "dumbbell": ("weights", "bar"),
    "sphere": ("lower half", "upper half"),
    "table": ("top", "legs"),
    "torus": ("outside", "inside"),
}
_CLASSES = tuple(_PARTS)


class SyntheticShapesDataModule(BuiltInDataModule):
    """A datamodule of generated solids in eight classes, which needs no download.

    The classes are box, chair, cone, cylinder, dumbbell, sphere, table and torus, each in varied
    proportions. A batch is `(points, labels)`, with `[B, N, C]` points and `[B]` class indices.

    Args:
        train_per_class: The number of training shapes of each class, including those held out for
            validation.
        test_per_class: The number of test shapes of each class.
        parts: Whether a batch has a third item: `[B, N]` part labels, such as a chair's seat, back
            and legs.
        **kwargs: The arguments of `PointCloudDataModule`, such as `num_points` and `batch_size`.

    Examples:
        >>> import lightning_pcaug as pcaug
        >>> data = pcaug.SyntheticShapesDataModule(train_per_class=2, num_points=64, batch_size=4)
        >>> points, labels = next(iter(data.test_dataloader()))
        >>> points.shape
        torch.Size([4, 64, 3])
        >>> [data.class_names[label] for label in labels]
        ['box', 'chair', 'cone', 'cylinder']
    """

    has_fixed_format = True

    def __init__(
        self,
        train_per_class: int = 64,
        test_per_class: int = 16,
        parts: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if train_per_class < 1 or test_per_class < 0:
            raise ValueError(
                "train_per_class must be at least 1 and test_per_class at least 0, "
                f"got {train_per_class} and {test_per_class}"
            )
        self.train_per_class, self.test_per_class = train_per_class, test_per_class
        self.parts = parts

    @property
    def part_names(self) -> list[str] | None:
        """The name of each part label, with `parts`."""
        names = [f"{name} {part}" for name, parts in _PARTS.items() for part in parts]
        return names if self.parts else None

    @property
    def all_class_names(self) -> list[str]:
        """The name of each label."""
        return list(_CLASSES)

    def _read_shapes(self) -> Shapes:
        """Generate the shapes. Each has its own seed, so the splits' sizes are independent."""
        templates = _build_templates(self.parts)
        prepared, labels, is_test = [], [], []
        for split, count in enumerate([self.train_per_class, self.test_per_class]):
            for index, label in np.ndindex(count, len(_CLASSES)):
                rng = np.random.default_rng([self.settings.seed, split, label, index])
                template = templates[_CLASSES[label]]
                stretched = template._replace(vertices=template.vertices * rng.uniform(0.7, 1.3, 3))
                settings = replace(self.settings, up="z", seed=int(rng.integers(2**63)))
                prepared.append(prepare_cloud(settings, stretched))
                labels.append(label)
                is_test.append(split == 1)
        clouds = np.stack([each.cloud for each in prepared])
        shapes = Shapes(clouds, np.array(labels, dtype=np.int64), np.array(is_test))
        if self.parts:
            parts = np.array([each.chosen.parts for each in prepared])
            shapes = shapes._replace(parts=parts[..., 0])
        return shapes


def _build_templates(labelled: bool) -> dict[str, Geometry]:
    """Return one z-up mesh of each class."""
    from trimesh import creation, util

    def build_box(size: tuple[float, ...], centre: tuple[float, ...]) -> Any:
        return creation.box(size).apply_translation(centre)

    def build_sphere(radius: float, x: float = 0) -> Any:
        return creation.icosphere(2, radius).apply_translation((x, 0, 0))

    def build_legs(x: float, y: float) -> list[Any]:
        return [build_box((0.1, 0.1, 0.9), (i * x, j * y, -0.45)) for i in (-1, 1) for j in (-1, 1)]

    seat, back = build_box((0.9, 0.9, 0.08), (0, 0, 0)), build_box((0.9, 0.08, 1), (0, 0.41, 0.5))
    pieces = {
        "box": [creation.box((1, 1, 1))],
        "chair": [seat, back, *build_legs(0.4, 0.4)],
        "cone": [creation.cone(0.6, 1.5)],
        "cylinder": [creation.cylinder(0.4, 1.8)],
        "dumbbell": [
            build_sphere(0.35, -0.8),
            build_sphere(0.35, 0.8),
            build_box((1, 0.12, 0.12), (0, 0, 0)),
        ],
        "sphere": [build_sphere(1)],
        "table": [build_box((1.6, 1, 0.06), (0, 0, 0)), *build_legs(0.7, 0.4)],
        "torus": [creation.torus(1, 0.3, major_sections=24, minor_sections=12)],
    }
    templates, first_part = {}, 0
    for name, meshes in pieces.items():
        mesh: Any = util.concatenate(meshes)
        templates[name] = Geometry(np.array(mesh.vertices), np.array(mesh.faces))
        if labelled:
            # Each face gets corners of its own, to carry its part.
            piece_indices = np.repeat(np.arange(len(meshes)), [len(each.faces) for each in meshes])
            parts = first_part + _assign_face_parts(
                name, piece_indices, mesh.triangles_center, mesh.face_normals
            )
            corners = np.array(mesh.triangles).reshape(-1, 3)
            faces = np.arange(len(corners)).reshape(-1, 3)
            templates[name] = Geometry(corners, faces, parts=parts.repeat(3)[:, None])
            first_part += len(_PARTS[name])
    return templates


def _assign_face_parts(
    name: str, piece_indices: np.ndarray, centres: np.ndarray, normals: np.ndarray
) -> Any:
    """Return each face's part index in its class, from its piece, centre and normal."""
    by_class = {
        "chair": np.minimum(piece_indices, 2),
        "dumbbell": piece_indices == 2,
        "sphere": centres[:, 2] > 0,
        "table": piece_indices > 0,
        "torus": np.hypot(*centres.T[:2]) < 1,
    }
    return by_class.get(name, np.abs(normals[:, 2]) > 0.99)
