"""Data sets whose classes and splits are the names of directories."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lightning_pcaug.data.cache.incremental import load_listed_files
from lightning_pcaug.data.labels.sources import LabelSource
from lightning_pcaug.data.loading.listing import (
    SPLITS,
    ListedFile,
    Listing,
    check_root,
    decode_class_name,
    find_shape_files,
    is_shape_file,
    list_directory,
    warn_skipped_files,
)
from lightning_pcaug.data.preprocessing import Preprocessing
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.names import decode_name, format_names

_SPLIT_WORDS = rf"{'|'.join(SPLITS)}|tests|eval|evaluation|dev|hold[ _-]?out|held[ _-]?out|trainval"
# Names that probably denote a split, whether or not `SPLITS` says which.
_SPLIT_LIKE_NAME = re.compile(
    rf"(?:{_SPLIT_WORDS})[ _-]?(?:set|data|dataset|split|files|\d+)?", re.I
)
# The formats that format-1 runs read. Any other file would shift their listing.
_FORMAT_1_SUFFIXES = {
    *(".off", ".obj", ".stl", ".glb", ".ply", ".npy"),
    *(".xyz", ".txt", ".csv", ".tsv", ".pts", ".asc"),
}
_SINGLE_CLASS_NAME = "shape"
_LAYOUTS = "class/{train,test}/, {train,test}/class/ or one bare directory per class"


class _Group(NamedTuple):
    """A directory whose files, at any depth, have one class and one split."""

    class_name: str
    split: str | None
    directory: Path


class ClassDirectories:
    """The layout of ``root``, detected from its top levels without reading a shape.

    Files with part ``labels`` need no class directories: without any, all are of one class.
    """

    def __init__(self, root: Path, labels: LabelSource | None = None) -> None:
        check_root(root)
        self._root, self._labels = root, labels
        self._groups: list[_Group] = []
        directories, files = self._list_layout(root)
        # Lists of names and labels are commonly stored in the root.
        self._outside_files = [f for f in files if f.suffix.lower() not in (".txt", ".csv")]
        # A single "train" among class directories is the vehicle.
        is_by_split = all(map(_get_split, directories))
        if not is_by_split and len(list(filter(_get_split, directories))) > 1:
            others = format_names(each.name for each in directories if not _get_split(each))
            raise self._build_layout_error(f"has {others} beside its split directories")
        if labels and not directories:
            self._groups, self._outside_files = [_Group(_SINGLE_CLASS_NAME, None, root)], []
        elif labels and is_by_split and self._has_no_classes(directories):
            self._groups = [_Group(_SINGLE_CLASS_NAME, _get_split(d), d) for d in directories]
        else:
            for directory in directories:
                self._add_groups(directory, is_by_split)
        self._check_groups()
        self.class_names = sorted({group.class_name for group in self._groups})
        self.is_split = self._groups[0].split is not None

    def load(
        self,
        settings: Preprocessing,
        classes: Sequence[str] | None = None,
        is_format_1: bool = False,
    ) -> Shapes:
        """Return the shapes, with the splits that the directories give.

        Args:
            settings: How to prepare each file.
            classes: The only classes to read; their labels stay those of `class_names`.
            is_format_1: Select the files that a format-1 run read, to reproduce its split.
        """
        listed = self.list_files(classes, is_format_1)
        return load_listed_files(listed, settings, labels=self._labels)

    def list_files(
        self, classes: Sequence[str] | None = None, is_format_1: bool = False
    ) -> list[ListedFile]:
        """Return the files that `load` reads, each with its class and split."""
        warn_skipped_files(
            list(filter(is_shape_file, self._outside_files)), "outside the class directories"
        )
        names = set(classes or self.class_names)
        found = [
            (group, file)
            for group in self._groups
            if group.class_name in names
            for file in find_shape_files(group.directory, self._labels, self._list_clouds)
        ]
        if is_format_1:
            found = _select_format_1_files(found)
        if empty := names - {group.class_name for group, _ in found}:
            raise ValueError(
                f"no mesh or point files in the class directory(ies) {format_names(sorted(empty))}"
            )
        if not is_format_1:
            self._check_files(found)
        label_by_name = {name: label for label, name in enumerate(self.class_names)}
        return [(file, label_by_name[group.class_name], group.split) for group, file in found]

    def _has_label_directory(self, directory: Path) -> bool:
        name = self._labels and self._labels.directory_name
        return bool(name and (directory / name).is_dir())

    def _list_clouds(self, directory: Path) -> Listing:
        """List ``directory`` without a label directory, or the unlabelled entries beside one.

        In SemanticKITTI's sequences, those are calibration files and directories of images.
        """
        directories, files = list_directory(directory)
        if not (labels := self._labels) or not self._has_label_directory(directory):
            return directories, files

        def has_labels(file: Path) -> bool:
            return (
                (path := labels.get_label_path(file)) is not None
                and path != file
                and path.is_file()
            )

        def may_hold_clouds(child: Path) -> bool:
            grandchildren, child_files = list_directory(child)
            return bool(grandchildren) or any(map(has_labels, child_files))

        directories = [child for child in directories if child.name != labels.directory_name]
        labelled_directories = list(filter(may_hold_clouds, directories))
        if not labelled_directories or any(map(has_labels, files)):
            return directories, files
        # A directory with shape files stays, so that a missing label file is reported.
        return [
            child
            for child in directories
            if child in labelled_directories or any(map(is_shape_file, list_directory(child)[1]))
        ], [file for file in files if file.suffix.lower() not in (".txt", ".csv")]

    def _list_layout(self, directory: Path) -> Listing:
        """List ``directory`` with only the subdirectories that can be classes or splits."""
        directories, files = self._list_clouds(directory)
        is_points_directory = len(directories) == 1 and not _get_split(directories[0])
        if is_points_directory and self._has_label_directory(directory):
            return [], files
        return directories, files

    def _has_no_classes(self, split_directories: Sequence[Path]) -> bool:
        """Return whether the splits hold clouds directly, or in uniquely named sequences."""
        children = [child for each in split_directories for child in self._list_layout(each)[0]]
        return not children or (
            len(split_directories) > 1
            and len({child.name for child in children}) == len(children)
            and all(map(self._has_label_directory, children))
        )

    def _add_groups(self, directory: Path, is_by_split: bool) -> None:
        children, files = self._list_layout(directory)
        name, split = decode_class_name(directory), _get_split(directory)
        if is_by_split:
            self._groups += [_Group(decode_class_name(child), split, child) for child in children]
        elif any(map(_get_split, children)):
            self._groups += [_Group(name, _get_split(child), child) for child in children]
        else:
            self._groups.append(_Group(name, None, directory))
            return
        self._outside_files += files

    def _check_groups(self) -> None:
        if not self._groups:
            raise self._build_layout_error("has no class directories")
        unsplit = [group.directory for group in self._groups if group.split is None]
        if 0 < len(unsplit) < len(self._groups):
            raise self._build_layout_error(
                f"mixes layouts: {format_names(unsplit)} belong(s) to no split"
            )
        names = [directory.name for directory in unsplit]
        unknown = [name for name in names if name.lower() not in SPLITS]
        if 0 < len(unknown) < len(names) and all(map(_SPLIT_LIKE_NAME.fullmatch, unknown)):
            raise self._build_layout_error(
                f"has {format_names(names)}, where {unknown[0]!r} may or may not be a split "
                "(name the splits train, val and test)"
            )
        trained = {group.class_name for group in self._groups if group.split == "train"}
        if trained and (untrained := {group.class_name for group in self._groups} - trained):
            raise self._build_layout_error(
                f"has no training directory for {format_names(sorted(untrained))}"
            )

    def _check_files(self, found: list[tuple[_Group, Path]]) -> None:
        """Raise for what only the files' paths show: links, unknown splits, partial validation."""
        owners: dict[Path, _Group] = {}
        parents = list(dict.fromkeys((group, file.parent) for group, file in found))
        for group, parent in parents:
            if (owner := owners.setdefault(parent.resolve(), group)) != group:
                raise self._build_layout_error(
                    f"reaches {parent.resolve()} from both {owner.directory} and "
                    f"{group.directory}, through a link"
                )
        if not self.is_split:
            self._check_unsplit_layout(parents)
        validated = {group.class_name for group, _ in found if group.split == "validation"}
        if validated and (missing := {group.class_name for group, _ in found} - validated):
            raise self._build_layout_error(
                f"has validation files, but none for {format_names(sorted(missing))}"
            )

    def _check_unsplit_layout(self, parents: list[tuple[_Group, Path]]) -> None:
        """Raise or warn for class directories that may be splits or the root."""
        paths = [parent.relative_to(self._root).parts for _, parent in parents]
        for path in paths:
            # "train" is the vehicle if it holds files, and no directories of them.
            if len(path) > 1 and (name := next(filter(_SPLIT_LIKE_NAME.fullmatch, path), None)):
                raise self._build_layout_error(
                    f"has {'/'.join(path)}, where {name!r} may or may not be a split"
                )
        if len(paths) < 2 or any(len(path) < 2 for path in paths):
            return
        if len(self.class_names) == 1:
            if self._groups[0].directory == self._root:
                return
            raise self._build_layout_error(
                f"has one class, {self.class_names[0]}, which may be the root"
            )
        children: dict[str, set[str]] = {}
        for name, child_name, *_ in paths:
            children.setdefault(name, set()).add(child_name)
        shared_names = set.intersection(*children.values())
        if len(children) > 1 and len(shared_names) > 1:
            warnings.warn(
                f"{format_names(children)} in {self._root} are taken as classes, though each holds "
                f"the directories {format_names(sorted(shared_names))}. If they are splits, "
                "rename them to train, val and test",
                stacklevel=2,
            )

    def _build_layout_error(self, cause: str) -> ValueError:
        """Return an error that shows the top two levels of the root."""
        lines = []
        top_directories = list_directory(self._root)[0]
        for directory in top_directories[:8]:
            children, files = list_directory(directory)
            entries = [f"{len(files)} file(s)"] if files else []
            entries += [f"{child.name}/" for child in children]
            lines.append(f"  {directory.name}/: {format_names(entries)}")
        if len(top_directories) > 8:
            lines.append(f"  and {len(top_directories) - 8} more")
        found = "\n".join([" Found:", *lines]) if lines else ""
        return ValueError(decode_name(f"{self._root} {cause}; expected {_LAYOUTS}.{found}"))


def _get_split(directory: Path) -> str | None:
    return SPLITS.get(directory.name.lower())


def _select_format_1_files(found: list[tuple[_Group, Path]]) -> list[tuple[_Group, Path]]:
    kept = [(group, file) for group, file in found if file.suffix.lower() in _FORMAT_1_SUFFIXES]
    if not kept:
        return found
    newer_files = [file for _, file in found if file.suffix.lower() not in _FORMAT_1_SUFFIXES]
    warn_skipped_files(newer_files, 'in formats that split_by="listing" does not take')
    return kept
