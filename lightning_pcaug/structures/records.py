"""The adapter for batches that are records of named arrays: Pointcept's dict, and PyG's `Data`."""

import copy
from collections.abc import Iterable, MutableMapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.ops.packed import get_cloud_index, get_offsets
from lightning_pcaug.structures.clouds import Axis, Clouds
from lightning_pcaug.structures.fields import convert_like, convert_to_tensor, is_sequence
from lightning_pcaug.structures.validation import validate_fields, validate_sample

_BOUNDARY_KEYS = ("ptr", "offset", "batch")
_CONNECTIVITY_KEYS = ("edge_index", "edge_attr", "edge_weight", "face", "adj_t")
# These keys must have one row per point. For any other key, the length decides.
_POINT_KEYS = ("x", "normal", "color", "strength", "segment", "instance", "feat", "grid_coord")
# These keys are per cloud if a batch has as many points as clouds.
_CLOUD_KEYS = ("y", "label", "category", "name")
# Pointcept keeps the points before sampling under these keys, in order to score all of them.
_UNSAMPLED_KEYS = {"origin_coord", "origin_segment", "origin_instance", "origin_offset", "inverse"}
# Pointcept's own transforms index only the keys listed under `_INDEXED_KEYS`, by default these.
_INDEXED_KEYS = "index_valid_keys"
_STRUCTURE_KEYS = (*_BOUNDARY_KEYS, *_CONNECTIVITY_KEYS, _INDEXED_KEYS)
_DEFAULT_INDEXED_KEYS = (
    "coord",
    "color",
    "normal",
    "superpoint",
    "strength",
    "segment",
    "instance",
)
# The field that records where points came from, in a graph with edges or faces.
_ROW_FIELD = "edge_index rows"


@runtime_checkable
class Graph(Protocol):
    """The interface of PyG's `Data` and `Batch` that the adapter uses."""

    def keys(self) -> Iterable[str]: ...

    def __getitem__(self, key: str) -> Any: ...

    def __setitem__(self, key: str, value: Any) -> None: ...


class RecordAdapter:
    """Converts one record to `clouds`, and augmented clouds to a record of the same type.

    An array or list with one row per point is a per-point field, and one with a row per cloud is
    a per-cloud field. Other entries are passed on unchanged.
    """

    def __init__(self, record: MutableMapping[str, Any] | Graph) -> None:
        self.record = record
        self.entries = entries = dict(record)
        self.points_key = "coord" if "coord" in entries else "pos"
        if not isinstance(entries.get(self.points_key), (Tensor, np.ndarray)):
            raise ValueError(
                "a dict or a graph needs an array of coordinates under 'coord' or 'pos', "
                f"got the keys {list(entries)}"
            )
        points = convert_to_tensor(entries[self.points_key])
        if points.ndim == 2:
            validate_sample(points, self.points_key)
        self.is_sample = points.ndim == 2 and entries.keys().isdisjoint(_BOUNDARY_KEYS)
        up_axis: Axis = "z" if self.points_key == "coord" else "y"
        if self.is_sample:
            geometry = Clouds.from_sample_unchecked(points, up_axis=up_axis)
        else:
            offsets = _read_offsets(entries, points.shape[0]) if points.ndim == 2 else None
            geometry = Clouds(points, offsets=offsets, up_axis=up_axis)
        self.clouds = self._attach_fields(geometry)

    def _attach_fields(self, clouds: Clouds) -> Clouds:
        points, batch_size, is_packed = clouds.points, clouds.batch_size, clouds.is_packed
        point_shape, reserved_keys = tuple(points.shape)[:-1], self._find_reserved_keys()
        per_cloud, per_point = {}, {}
        for key, values in self.entries.items():
            if key in reserved_keys:
                continue
            if is_array := isinstance(values, (Tensor, np.ndarray)):
                shape = tuple(values.shape)
            else:
                shape = (len(values),) if is_sequence(values) else ()
            matches_points = shape[: len(point_shape)] == point_shape
            matches_clouds = shape[:1] == (batch_size,)
            if not is_array:
                matches_points &= isinstance(values, list) and not matches_clouds
            if matches_points and not (matches_clouds and is_packed and key in _CLOUD_KEYS):
                per_point[key] = _convert_point_field(values, points)
            elif is_array and shape and key in _POINT_KEYS:
                validate_fields({}, {key: convert_to_tensor(values)}, batch_size, points)  # raises
            elif matches_clouds:
                is_numeric = is_array and not _holds_objects(values)
                per_cloud[key] = convert_to_tensor(values) if is_numeric else values
        if is_packed and not self.entries.keys().isdisjoint(_CONNECTIVITY_KEYS):
            per_point[_ROW_FIELD] = torch.arange(len(points), device=points.device)
        return clouds.replace_unchecked(per_cloud=per_cloud, per_point=per_point)

    def _find_reserved_keys(self) -> set[str]:
        """Return the keys that are not fields, whatever their length."""
        if self.points_key == "pos":
            return {"pos", *_STRUCTURE_KEYS, *self._find_boundary_keys()}
        unsampled_keys = _UNSAMPLED_KEYS.difference(self.entries.get(_INDEXED_KEYS, ()))
        return {"coord", *_STRUCTURE_KEYS, *unsampled_keys}

    def _list_fields(self, clouds: Clouds) -> dict[str, Any]:
        """Return the points and fields of `clouds` by their keys in the record."""
        fields = {self.points_key: clouds.points, **clouds.per_cloud, **clouds.per_point}
        fields.pop(_ROW_FIELD, None)
        return fields

    def _find_boundary_keys(self) -> dict[str, str]:
        """Return the keys that describe the clouds' boundaries, with the format of each."""
        keys = {key: key for key in _BOUNDARY_KEYS if key in self.entries}
        # PyG's `follow_batch` adds these, which repeat the boundaries if a field is per point.
        for name in self.entries if "ptr" in keys else ():
            offsets = self.entries.get(f"{name}_ptr")
            if isinstance(offsets, Tensor) and torch.equal(offsets, self.entries["ptr"]):
                keys |= {f"{name}_ptr": "ptr", f"{name}_batch": "batch"}
        return keys

    def restore(self, clouds: Clouds) -> Any:
        """Return a shallow copy of the record, with the points and fields of `clouds`."""
        if not self.clouds.is_packed:
            clouds = clouds.to_dense()
        self._check_connectivity(clouds)
        record: Any = copy.copy(self.record)
        fields, input_fields = self._list_fields(clouds), self._list_fields(self.clouds)
        for key in input_fields.keys() - fields.keys():
            del record[key]
        is_resized = clouds.offsets is not self.clouds.offsets
        if is_resized and self.clouds.is_packed:
            fields |= self._get_boundaries(clouds)
        for key, values in fields.items():
            if key in input_fields and values is input_fields[key]:
                continue
            original = self.entries.get(key, self.entries[self.points_key])
            if key in self.clouds.per_point and _holds_objects(original):
                values = _take_objects(original, values)
            record[key] = convert_like(values, original)
        is_pointcept_sample = self.is_sample and isinstance(self.entries.get("coord"), np.ndarray)
        if is_pointcept_sample and (new_keys := [k for k in fields if k not in self.entries]):
            listed_keys = self.entries.get(_INDEXED_KEYS, _DEFAULT_INDEXED_KEYS)
            record[_INDEXED_KEYS] = list(dict.fromkeys([*listed_keys, *new_keys]))
        if not isinstance(record, (dict, MutableMapping)) and hasattr(record, "_slice_dict"):
            _update_collation(record, clouds, self.points_key, is_resized)
        return record

    def _check_connectivity(self, clouds: Clouds) -> None:
        if (rows := self.clouds.per_point.get(_ROW_FIELD)) is None:
            return
        has_same_rows = torch.equal(rows, clouds.per_point[_ROW_FIELD])
        if not (has_same_rows and torch.equal(clouds.get_offsets(), self.clouds.get_offsets())):
            keys = [key for key in _CONNECTIVITY_KEYS if key in self.entries]
            raise ValueError(
                f"the augmentation dropped, reordered or mixed points, which invalidates {keys}: "
                "delete these keys, and build the graph after augmenting"
            )

    def _get_boundaries(self, clouds: Clouds) -> dict[str, Any]:
        offsets, total = clouds.get_offsets(), len(clouds.points)
        boundaries: dict[str, Any] = {"num_nodes": total} if "num_nodes" in self.entries else {}
        for key, kind in self._find_boundary_keys().items():
            if kind == "batch":
                values = get_cloud_index(offsets, total)
            else:
                values = offsets if kind == "ptr" else offsets[1:]
            original = torch.as_tensor(self.entries[key])
            boundaries[key] = values.to(original.device, original.dtype)
        return boundaries


def _holds_objects(values: object) -> bool:
    """Return whether `values` is a list, or an array that torch cannot represent.

    Its per-point field holds row numbers instead.
    """
    if isinstance(values, np.ndarray):
        return values.dtype.kind not in "biufc"
    return isinstance(values, list)


def _convert_point_field(values: Any, points: Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if _holds_objects(values):
        shape = points.shape[:-1]
        return torch.arange(shape.numel(), device=points.device).view(shape)
    return convert_to_tensor(values)


def _take_objects(values: list[Any] | np.ndarray, rows: Tensor) -> list[Any] | np.ndarray:
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    return values.reshape(-1, *values.shape[rows.ndim :])[rows.numpy(force=True)]


def _read_offsets(entries: dict[str, Any], total: int) -> Tensor:
    if "ptr" in entries:
        return torch.as_tensor(entries["ptr"])
    if "offset" in entries:
        ends = torch.as_tensor(entries["offset"])
        if ends.ndim != 1 or ends.is_floating_point() or ends[-1:].tolist() != [total]:
            raise ValueError(
                f"offset must be the [B] cumulative point counts, which end at {total}, got "
                f"{entries['offset']}. Store any other offset under another key"
            )
        return F.pad(ends, (1, 0))
    cloud_index = torch.as_tensor(entries["batch"])
    if cloud_index.shape != (total,) or (F.pad(cloud_index, (1, 0)).diff() < 0).any():
        raise ValueError(f"batch must be [{total}] sorted cloud indices from 0, got {cloud_index}")
    return get_offsets(cloud_index.bincount(minlength=1))


def _update_collation(batch: Any, clouds: Clouds, points_key: str, is_resized: bool) -> None:
    """Update the tables with which a PyG `Batch` splits itself, as in `batch[0]`."""
    slices, increments = dict(batch._slice_dict), dict(batch._inc_dict)
    if is_resized:
        offsets = clouds.get_offsets().cpu()
        if clouds.batch_size != batch._num_graphs:  # The old tables describe other graphs.
            slices, increments = {}, {}
        slices |= dict.fromkeys([points_key, *clouds.per_point], offsets)
        slices |= dict.fromkeys(clouds.per_cloud, torch.arange(len(offsets)))
        batch._num_graphs = clouds.batch_size
        if hasattr(batch, "_num_nodes"):
            batch._num_nodes = offsets.diff().tolist()
    for key in clouds.per_cloud:  # PyG omits a key that has no entry, such as a new "label".
        slices.setdefault(key, torch.arange(clouds.batch_size + 1))
    batch._slice_dict, batch._inc_dict = slices, {key: increments.get(key) for key in slices}
