"""The standard names of LAS classification codes, for pictures."""

from collections.abc import Sequence

from lightning_pcaug.data.readers.columns import canonicalise_name
from lightning_pcaug.tasks import Task

# From the ASPRS specification. Codes 8 and 12 are omitted, as their meaning depends on the format.
_NAME_BY_CODE = {
    "0": "never classified",
    "1": "unclassified",
    "2": "ground",
    "3": "low vegetation",
    "4": "medium vegetation",
    "5": "high vegetation",
    "6": "building",
    "7": "low noise",
    "9": "water",
    "10": "rail",
    "11": "road surface",
    "13": "guard wire",
    "14": "conductor wire",
    "15": "transmission tower",
    "16": "wire connector",
    "17": "bridge deck",
    "18": "high noise",
    "19": "overhead structure",
    "20": "ignored ground",
    "21": "snow",
    "22": "temporal exclusion",
}
# Labels that include this code are usually a data set's own numbering, stored in a LAS file.
_RESERVED_CODE = "8"


def has_classification_labels(task: Task) -> bool:
    """Return whether the task's labels are from the column `classification`."""
    return canonicalise_name(task.label_metadata.get("part_labels") or "") == "classification"


def add_las_class_names(task: Task, names: Sequence[str]) -> list[str]:
    """Return the task's output `names`, with each bare LAS code as in "2 (ground)"."""
    is_standard = has_classification_labels(task) and _RESERVED_CODE not in names
    name_by_code = _NAME_BY_CODE if is_standard else {}
    return [f"{name} ({name_by_code[name]})" if name in name_by_code else name for name in names]
