"""Loading the files of a data set through the cache, preparing only the new and changed ones.

An entry is named ``SETTINGS-SOURCES-VARIANT``: a digest of the settings other than the seed, a
digest of every file's status, and the seed if any row depends on it. A new entry copies the rows
of unchanged files from earlier entries with the same settings, and then replaces them.
"""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_pcaug.data.cache import entries
from lightning_pcaug.data.errors import UnusableFilesError, warn_removed_points
from lightning_pcaug.data.labels.sources import LabelSource
from lightning_pcaug.data.loading.listing import ListedFile
from lightning_pcaug.data.loading.streaming import FileFailure, get_format_suffix, map_files
from lightning_pcaug.data.preprocessing import Preprocessing, prepare_cloud
from lightning_pcaug.data.readers import list_cloud_files, read_geometry
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.data.splitting.fingerprints import compute_fingerprint

_ANY_SEED = "any"


class _Record(NamedTuple):
    """The metadata of one row of an entry. The first three fields are known without reading.

    Attributes:
        path: The absolute path of the file or cloud directory.
        status: A digest of the sizes and times of all files that the row is read from.
        context: What else the row depends on: the up axis, and the status of any glTF buffers.
        checksum: Of the contents of the row's files.
        seed: The seed with which the row was sampled, or None if the row is independent of it.
        file_labels: The `FileLabels` as JSON, if there are part labels.
    """

    path: str
    status: str
    context: str
    checksum: str = ""
    seed: int | None = None
    file_labels: str | None = None


# One prepared file: its metadata, and its value for each array of the entry.
type _Row = tuple[_Record, dict[str, Any]]


def load_listed_files(
    listed: Sequence[ListedFile],
    settings: Preprocessing,
    in_order: bool = False,
    labels: LabelSource | None = None,
) -> Shapes:
    """Return the prepared shapes. ``in_order`` says that each file's first points cover its shape.

    Raises:
        UnusableFilesError: Lists every unusable file. The others stay in the cache.
    """
    files, classes, splits = zip(*listed, strict=True)
    arrays = _EntryLoader(files, settings, in_order, labels).load_arrays()
    warn_removed_points(files, arrays)
    records = _decode_records(arrays if labels else None).values()
    prepared: dict[str, Any] = {name: arrays[name] for name in Shapes._fields if name in arrays}
    return Shapes(
        labels=np.array(classes, np.int64),
        is_test=np.array(splits) == "test",
        is_validation=np.array(splits) == "validation",
        sources=list(files),
        file_labels=[str(record.file_labels) for record in records] or None,
        **prepared,
    )


class _EntryLoader:
    """Finds or builds the entry for one list of files under one set of settings."""

    def __init__(
        self,
        files: Sequence[Path],
        settings: Preprocessing,
        in_order: bool,
        labels: LabelSource | None,
    ) -> None:
        self.files, self.settings, self.in_order, self.labels = files, settings, in_order, labels
        digest_buffers = cache(_digest_gltf_buffers)
        self.sources = [self._describe_source(file, digest_buffers) for file in files]
        key = settings.get_cache_key([]) | {"seed": None}
        self.prefix = entries.compute_digest([key, in_order, labels and labels.source])
        self.sources_digest = entries.compute_digest([self.prefix, [s[:3] for s in self.sources]])
        self.failures: list[FileFailure] = []

    def load_arrays(self) -> entries.Arrays:
        if arrays := self._read_current_entry():
            return arrays
        with entries.lock_building(self.sources_digest):
            # Another process may have built it while this one waited.
            return self._read_current_entry() or self._build_current_entry()

    def _get_entry_path(self, variant: object) -> Path:
        return entries.get_entry_path(f"{self.prefix}-{self.sources_digest}-{variant}")

    def _read_current_entry(self) -> entries.Arrays | None:
        for variant in (_ANY_SEED, self.settings.seed):
            arrays = entries.read_entry(self._get_entry_path(variant))
            if len(_decode_records(arrays)) == len(self.files):
                return arrays
        return None

    def _build_current_entry(self) -> entries.Arrays:
        reused_rows, superseded_paths = self._find_reusable_rows()
        # The variant is known only once the files are read, so the entry is renamed afterwards.
        path = self._get_entry_path(f"{self.settings.seed}-incomplete")
        shape = len(self.files), *self.settings.cloud_shape
        arrays = entries.build_entry(path, shape, partial(self._append_rows, reused_rows))
        reused_rows.clear()  # Releases the mappings, and so the locks, of the earlier entries.
        if path.exists():
            if not self.failures:
                is_seeded = any(row.seed is not None for row in _decode_records(arrays).values())
                variant = self.settings.seed if is_seeded else _ANY_SEED
                with suppress(OSError):
                    path = path.replace(self._get_entry_path(variant))
            for superseded_path in superseded_paths - {path}:
                entries.remove_entry(superseded_path)
            entries.enforce_size_limit(path)
        if self.failures:
            raise UnusableFilesError(self.failures)
        return arrays

    def _find_reusable_rows(self) -> tuple[dict[int, _Row], set[Path]]:
        """Return the cached rows by file index, and the entries that the new one supersedes."""
        index_by_path = {source.path: index for index, source in enumerate(self.sources)}
        rows: dict[int, _Row] = {}
        superseded_paths = set()
        for path in entries.find_entries(self.prefix):
            records = _decode_records(entries.read_entry(path, ["records"]))
            shared = {row: r for row, r in records.items() if r.path in index_by_path}
            if not shared:
                continue
            other_records = (r for row, r in records.items() if row not in shared)
            if all(map(self._has_current_seed, records.values())) and not any(
                os.path.exists(record.path) for record in other_records
            ):
                superseded_paths.add(path)
            reusable = {
                index: (row, record)
                for row, record in shared.items()
                if (index := index_by_path[record.path]) not in rows
                and self._is_reusable(record, index)
            }
            if reusable and (arrays := entries.read_entry(path)):
                del arrays["records"]
                for index, (row, record) in reusable.items():
                    values = {name: array[row] for name, array in arrays.items()}
                    rows[index] = record._replace(status=self.sources[index].status), values
        return rows, superseded_paths

    def _has_current_seed(self, record: _Record) -> bool:
        return record.seed in (None, self.settings.seed)

    def _is_reusable(self, record: _Record, index: int) -> bool:
        source = self.sources[index]
        if record.context != source.context or not self._has_current_seed(record):
            return False
        # chmod and touch change a file's status, but not its contents.
        return record.status == source.status or record.checksum == _compute_checksum(
            _list_dependencies(self.files[index], self.labels)
        )

    def _append_rows(
        self, reused_rows: dict[int, _Row], append_cloud: Callable[[np.ndarray], None]
    ) -> entries.Arrays:
        """Append every cloud and return the other arrays. A failed file leaves a row of zeros."""
        self.failures = []
        arrays: entries.Arrays = {}
        records = {}
        new_files = [file for index, file in enumerate(self.files) if index not in reused_rows]
        prepare = partial(
            _prepare_file, settings=self.settings, in_order=self.in_order, labels=self.labels
        )
        with closing(map_files(prepare, new_files, self.settings.kept_points)) as results:
            for index, source in enumerate(self.sources):
                if index in reused_rows:
                    records[index], values = reused_rows[index]
                elif isinstance(result := next(results), FileFailure):
                    self.failures.append(result)
                    values = {"points": np.zeros(self.settings.cloud_shape, np.float32)}
                else:
                    metadata, values = result
                    records[index] = _Record(*source[:3], *metadata)
                append_cloud(values["points"])
                for name, value in values.items():
                    if name != "points":
                        if name not in arrays:
                            arrays[name] = np.zeros((len(self.files), *value.shape), value.dtype)
                        arrays[name][index] = value
            next(results, None)  # Completes the progress bar.
        return arrays | {"records": np.frombuffer(json.dumps(records).encode(), np.uint8)}

    def _describe_source(self, file: Path, digest_buffers: Callable[[Path], str]) -> _Record:
        suffix = get_format_suffix(file)
        context = str(self.settings.get_up_axis(suffix))
        if suffix == ".gltf":
            context += digest_buffers(file.parent)
        statuses = list(map(entries.read_file_status, _list_dependencies(file, self.labels)))
        return _Record(os.path.abspath(file), entries.compute_digest(statuses), context)


def _prepare_file(
    path: Path, settings: Preprocessing, in_order: bool, labels: LabelSource | None
) -> tuple[tuple[str, int | None, str | None], dict[str, Any]]:
    """Return the last three fields of the file's `_Record`, and its value for each array."""
    # Computed first: if the file changes while it is read, the checksum is then out of date.
    checksum = _compute_checksum(_list_dependencies(path, labels))
    if labels:
        geometry, file_labels = labels.read_labelled(path, settings.column_selection)
    else:
        geometry, file_labels = read_geometry(path, settings.column_selection), None
    fingerprint = compute_fingerprint(geometry)
    prepared = prepare_cloud(settings, geometry, get_format_suffix(path), in_order, overwrite=True)
    fingerprint["id"] = prepared.id
    values = {
        "points": prepared.cloud,
        "ids": np.uint64(prepared.id),
        "sizes": prepared.size,
        "fingerprints": fingerprint,
        **{name: np.int64(count) for name, count in prepared.removed._asdict().items()},
    }
    if prepared.chosen.parts is not None:
        values["parts"] = prepared.chosen.parts[:, 0]
    # The farthest points of a point file are deterministic.
    is_seeded = geometry.faces is not None or settings.sampling != "farthest"
    return (checksum, settings.seed if is_seeded else None, file_labels), values


def _decode_records(arrays: entries.Arrays | None) -> dict[int, _Record]:
    """Return the records of an entry by row. Rows of failed files have none."""
    fields_by_row = json.loads(arrays["records"].tobytes()) if arrays else {}
    return {int(row): _Record(*fields) for row, fields in fields_by_row.items()}


def _list_dependencies(path: Path, labels: LabelSource | None) -> list[Path]:
    files = list_cloud_files(path)
    label_path = labels and labels.get_label_path(path)
    return [*files, label_path] if label_path else files


def _compute_checksum(files: Sequence[Path]) -> str:
    """Return a digest of the name, size and CRC-32 of each file."""
    summaries: list[object] = []
    for path in files:
        try:
            with path.open("rb") as file:
                crc = 0
                while block := file.read(1 << 18):
                    crc = zlib.crc32(block, crc)
                summaries.append([path.name, file.tell(), crc])
        except OSError:  # Preparing the file reports the cause.
            summaries.append(None)
    return entries.compute_digest(summaries)


def _digest_gltf_buffers(directory: Path) -> str:
    """Return a digest of the status of every file that a glTF scene here may use as a buffer."""
    buffers = sorted(directory.rglob("*.bin"))
    return entries.compute_digest(list(map(entries.read_file_status, buffers)))
