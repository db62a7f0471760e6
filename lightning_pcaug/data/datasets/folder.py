"""A user's own meshes or point files, or their own HDF5 set."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from lightning_pcaug.data.annotations.labelling import Annotations
from lightning_pcaug.data.annotations.values import TargetType
from lightning_pcaug.data.arguments import check_fraction
from lightning_pcaug.data.batching import Batch
from lightning_pcaug.data.datasets.built_in import BuiltInDataModule
from lightning_pcaug.data.datasets.class_directories import ClassDirectories
from lightning_pcaug.data.datasets.file_list import (
    FileList,
    has_only_loose_files,
    list_unlabelled_files,
)
from lightning_pcaug.data.datasets.hdf5 import Hdf5Dataset, is_hdf5_dataset
from lightning_pcaug.data.labels.mapping import (
    PartMapping,
    build_part_mapping,
    count_labels,
    encode_parts,
    encode_shapes,
    find_file_parts,
    format_part_summary,
    keep_named_noise_classes,
    parse_ignored_labels,
    parse_part_names,
)
from lightning_pcaug.data.labels.sources import LabelledShape, LabelSource
from lightning_pcaug.data.loading.streaming import get_format_suffix
from lightning_pcaug.data.metadata import PartLayout
from lightning_pcaug.data.preprocessing import prepare_cloud
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.data.splitting.rules import draw_held_out
from lightning_pcaug.serialization.io import read_checkpoint
from lightning_pcaug.serialization.migrations import migrate_data_arguments
from lightning_pcaug.structures.clouds import IGNORED


class FolderDataModule(BuiltInDataModule):
    """A datamodule for your own mesh or point files, labelled by their directories or by a table.

    A batch is `(points, labels)`, with `[B, N, C]` points and `[B]` class indices. The labels are
    `[B, K]` floats for K numeric targets, and `[B, 0]` for files without labels. With
    `part_labels`, a batch has a third item, the `[B, N]` part labels, and class directories are
    optional.

    Args:
        root: The data directory, which may be read-only. Its layout is `CLASS/{train,test}/`,
            `{train,test}/CLASS/` or `CLASS/`; or it holds HDF5 files with the arrays `data` and
            `label`. Any `val` directories or files are the validation split. Files outside class
            directories have the labels of `annotations_file`, or else none.
        annotations_file: A CSV file with a header and one row for each file. The path is relative
            to the working directory or to `root`. A column named `split` assigns the splits.
        target_column: The column of `annotations_file` with the class or the numeric target; or a
            list of numeric columns.
        target_type: Whether `target_column` is a "class" or "numeric". By default words are
            classes, and so are whole numbers that each occur at least twice on average.
        group_column: The column of `annotations_file` with each file's group, such as a site. All
            files of a group are in one split.
        normalise: Whether each cloud is scaled to radius 1. By default true, except for numeric
            targets, which may depend on size.
        test_fraction: The fraction of the shapes that is held out for testing, if the data has no
            test split.
        keep_split_duplicates: Whether a shape that occurs in two splits stays in both, which leaks
            it into training. By default the training copy is removed.
        part_labels: For segmentation, where the per-point labels are: the name of a column, such as
            `label`; a pattern for a file beside each cloud, such as `*.seg` or `*_labels.npy`; or
            the name of an HDF5 array, such as `pid`.
        part_names: A dict from label to name, or a list with the name of each label from 0. Labels
            with the same name form one part. By default each label in the files is a part.
        ignore_label: The label, or labels, of points that the loss and the metrics exclude.
        **kwargs: The arguments of `PointCloudDataModule`, such as `num_points` and `batch_size`.

    Examples:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> import lightning_pcaug as pcaug
        >>> for name in "oak", "pine":
        ...     Path("trees", name).mkdir(parents=True, exist_ok=True)
        ...     for index in range(10):
        ...         np.save(f"trees/{name}/{index}.npy", np.random.rand(200, 3))
        >>> data = pcaug.FolderDataModule("trees", num_points=64, batch_size=4)
        >>> data.class_names
        ['oak', 'pine']
        >>> points, labels = next(iter(data.train_dataloader()))
        >>> points.shape
        torch.Size([4, 64, 3])
    """

    root: Path

    def __init__(
        self,
        root: str | Path,
        *,
        annotations_file: str | Path | None = None,
        target_column: str | list[str] | None = None,
        target_type: TargetType | None = None,
        group_column: str | None = None,
        normalise: bool | None = None,
        test_fraction: float = 0.2,
        keep_split_duplicates: bool = False,
        part_labels: str | None = None,
        part_names: list[str] | dict[int | str, str] | None = None,
        ignore_label: int | float | str | list[int | float | str] | None = IGNORED,
        **kwargs: Any,
    ) -> None:
        if "published" in kwargs:
            raise TypeError("the argument published has been renamed to keep_split_duplicates")
        super().__init__(normalise=normalise is not False, **kwargs)
        check_fraction("test_fraction", test_fraction)
        self.root = Path(root).expanduser().resolve()
        self.test_fraction = test_fraction
        self.keep_split_duplicates = keep_split_duplicates
        self.part_labels = part_labels
        self._labels = None if part_labels is None else LabelSource(part_labels)
        self._part_names = parse_part_names(part_names)
        self._ignored = parse_ignored_labels(ignore_label)
        if part_labels is None and (part_names is not None or self._ignored != [IGNORED]):
            raise ValueError(
                "part_names and ignore_label need part_labels, which locates the labels"
            )
        # NumPy values and ranges do not load under weights_only.
        if "part_names" in self.hparams:
            self.hparams["part_names"] = self._part_names
        if type(self.hparams.get("ignore_label", IGNORED)) is not int:
            self.hparams["ignore_label"] = self._ignored
        if part_labels and self._part_names and kwargs.get("noise_classes") is None:
            codes = keep_named_noise_classes(
                self.settings.noise_classes, part_labels, self._part_names, self._ignored
            )
            self.settings = replace(self.settings, noise_classes=codes)
        self._mapping: PartMapping | None = None
        self._summary = ""
        self.group_column = group_column
        self._annotations: Annotations | None = None
        if annotations_file is not None:
            path = _find_annotations_file(annotations_file, self.root)
            self._annotations = Annotations(path, target_column, target_type, group_column)
            if "annotations_file" in self.hparams:
                self.hparams["annotations_file"] = str(path)
        elif target_column or target_type or group_column:
            raise ValueError(
                "target_column, target_type and group_column need annotations_file, a CSV file "
                "with one row for each file"
            )
        if part_labels and (target_column or not self.labelled):
            raise ValueError("part_labels excludes target_column and labelled=False")
        if normalise is None and target_column and self._has_numeric_targets():
            self.settings = replace(self.settings, normalise=False)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Instantiate the datamodule from the arguments that a checkpoint stores.

        Args:
            checkpoint_path: A path, an fsspec URL or a file object.
            map_location: Passed to Lightning's method of this name.
            hparams_file: A file of arguments, as for Lightning's method.
            weights_only: Whether to refuse pickled objects, which could run code. None refuses them
                too.
            **kwargs: Constructor arguments that replace the stored ones.
        """
        checkpoint = read_checkpoint(checkpoint_path, weights_only is not False)
        key = cls.CHECKPOINT_HYPER_PARAMS_KEY
        checkpoint[key] = migrate_data_arguments(checkpoint.get(key, {}))
        stream = io.BytesIO()
        torch.save(checkpoint, stream)
        stream.seek(0)
        return super().load_from_checkpoint(
            stream, map_location, hparams_file, weights_only, **kwargs
        )

    @cached_property
    def _layout(self) -> ClassDirectories | FileList | Hdf5Dataset:
        annotations = self._annotations
        if is_hdf5_dataset(self.root):
            if annotations:
                raise ValueError(f"annotations_file names files, but {self.root} is an HDF5 set")
            return Hdf5Dataset(self.root)
        has_targets = annotations and annotations.target_names
        is_unlabelled = not self._labels and has_only_loose_files(self.root)
        if has_targets or is_unlabelled or not self.labelled:
            files = list_unlabelled_files(self.root)
        else:
            directories = ClassDirectories(self.root, self._labels)
            if annotations is None:
                return directories
            files = FileList.from_listed(directories.list_files(), directories.class_names)
        return annotations.label_files(self.root, files) if annotations else files

    @property
    def part_names(self) -> list[str] | None:
        """The name of each part index in a batch, if the files have part labels."""
        return None if self._labels is None else list(self._get_mapping().names)

    @property
    def part_layout(self) -> PartLayout | None:
        """The parts' names, categories and labels in the files, as plain data for checkpoints."""
        layout = super().part_layout
        if layout is None or self._labels is None:
            return layout
        mapping = self._get_mapping()
        if len(mapping.names) != len(layout["part_names"]):  # A subclass defines other parts.
            return layout
        counts = count_labels(self._get_partition().shapes.file_labels)
        return layout | {
            "part_codes": mapping.codes,
            "ignore_label": mapping.ignored,
            "file_parts": find_file_parts(counts, mapping),
        }

    @property
    def all_class_names(self) -> list[str] | None:
        """The sorted names of the classes, or those of the numeric targets; None without labels."""
        names = self._layout.class_names
        return None if names is None else list(names)

    def _has_numeric_targets(self) -> bool:
        return isinstance(self._layout, FileList) and self._layout.labels.ndim == 2

    def _read_shapes(self) -> Shapes:
        """Return all shapes, split as the layout says, or else by a draw."""
        selected = self._classes and self.class_names
        if isinstance(self._layout, Hdf5Dataset):
            shapes = self._layout.load(self.settings, labels=self._labels)
        elif isinstance(self._layout, FileList):
            shapes = self._layout.load(self.settings, selected, self._labels)
        else:
            shapes = self._layout.load(self.settings, selected, self._split_rule.by == "listing")
        if self._labels:
            shapes = self._encode_labels(shapes)
        if not (self._layout.is_split or self.num_folds):
            rule, record = self._split_rule, self._pinning_record
            is_test = draw_held_out("test", shapes.strata, shapes.ids, rule, record, shapes.groups)
            shapes = shapes._replace(is_test=is_test)
        return shapes

    def train_dataloader(self) -> DataLoader[Batch]:
        """Return the training loader. Raise `ValueError` if no category has two or more parts."""
        if self._labels and all(len(parts) < 2 for parts in self.category_parts):
            raise ValueError(
                "the sampled points have only one part"
                + (" in each class" if self.num_categories else "")
                + f", so any model would score 100%. {self._summary} If an ignored label is a "
                "part, remove it from ignore_label; ignore_label=[] ignores none."
            )
        return super().train_dataloader()

    def read_labelled_shapes(self, rows: Sequence[int]) -> Iterator[LabelledShape | None]:
        """Yield all points and part labels of some shapes' files; None for a shape without one.

        Args:
            rows: The indices of the shapes.
        """
        shapes = self._get_partition().shapes
        for row in rows:
            if shapes.sources is None or shapes.file_labels is None or self._labels is None:
                yield None
                continue
            shape, file_labels = self._read_labelled_shape(str(shapes.sources[row]), self._labels)
            indices = self._get_mapping().build_index()
            yield shape._replace(
                parts=encode_parts(shape.parts, file_labels, indices),
                sample_parts=encode_parts(shape.sample_parts, file_labels, indices),
            )

    def _read_labelled_shape(self, source: str, labels: LabelSource) -> tuple[LabelledShape, str]:
        """Return a shape whose parts index its own distinct labels, and those labels as JSON."""
        if isinstance(self._layout, Hdf5Dataset):
            geometry, sample, file_labels = self._layout.read_shape(source, self.settings, labels)
        else:
            geometry, file_labels = labels.read_labelled(
                Path(source), self.settings.column_selection
            )
            sample = prepare_cloud(self.settings, geometry, get_format_suffix(Path(source))).chosen
        sample = sample.take(slice(self.settings.num_points))
        assert geometry.parts is not None
        assert sample.parts is not None
        arrays = geometry.vertices, geometry.parts[:, 0], sample.vertices, sample.parts[:, 0]
        return LabelledShape(*arrays), file_labels

    def _get_mapping(self) -> PartMapping:
        shapes = self._get_partition().shapes
        if self._mapping is not None:
            return self._mapping
        # A subclass's load_shapes has not called this class's.
        return build_part_mapping(count_labels(shapes.file_labels), self._part_names, self._ignored)

    def _encode_labels(self, shapes: Shapes) -> Shapes:
        counts = count_labels(shapes.file_labels)
        mapping = build_part_mapping(counts, self._part_names, self._ignored)
        encoded = encode_shapes(shapes, [mapping.build_index()] * len(self.all_class_names or ()))
        if (summary := format_part_summary(mapping, counts)) != self._summary:
            rank_zero_info(summary)
        self._mapping, self._summary = mapping, summary
        return encoded


def _find_annotations_file(name: str | Path, root: Path) -> Path:
    for path in Path(name).expanduser(), root / name:
        if path.is_file():
            return path.parent.resolve() / path.name
    raise FileNotFoundError(f"annotations_file {name} is not in the working directory or in {root}")
