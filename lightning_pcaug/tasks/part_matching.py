"""Matching a data set's parts to the outputs of a trained model.

Both are described by a layout, as in a datamodule's `part_layout`. The data numbers only the parts
in its own files, so its indices can differ from the model's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_pcaug.augment import IGNORED
from lightning_pcaug.data.labels import Label, PartMapping

Layout = Mapping[str, Any]


def get_part_codes(layout: Layout) -> list[list[Label]]:
    """Return the file labels of each part. In a layout that lists none, they are the indices."""
    return layout.get("part_codes") or [[index] for index in range(len(layout["part_names"]))]


def fit_layout(layout: Layout, output_count: int) -> dict[str, Any]:
    """Return the model's layout for data of this `layout`.

    `output_count` is the task's `num_parts`, or 0 if none was given. If it differs from the data's
    number of parts, the model has one output for each code below it.
    """
    part_count = len(layout["part_names"])
    if output_count in (0, part_count):
        return dict(layout)
    codes = layout.get("part_codes", [[]])
    if not all(len(merged) == 1 and merged[0] in range(output_count) for merged in codes):
        raise ValueError(
            f"the task was given {output_count} parts, but the data has {part_count}: "
            "Segmentation() takes them from the data"
        )
    name_by_code = {code: name for (code,), name in zip(codes, layout["part_names"], strict=True)}
    return dict(layout) | {
        "part_names": [name_by_code.get(code, str(code)) for code in range(output_count)],
        "part_codes": [[code] for code in range(output_count)],
        "category_parts": [[codes[p][0] for p in parts] for parts in layout["category_parts"]],
    }


def match_parts(model: Layout, data: Layout) -> list[int]:
    """Return the model's index, or `IGNORED`, for each of the data's parts.

    Raises if the data holds a part for which the model has no output.
    """
    names = model["part_names"]
    if "part_codes" not in data:
        if names == data["part_names"]:
            return list(range(len(names)))
        matches = [names.index(name) if name in names else None for name in data["part_names"]]
    else:
        mapping = PartMapping(names, get_part_codes(model), model.get("ignore_label", []))
        indices = mapping.build_index()
        if indices.get(IGNORED, IGNORED) != IGNORED and IGNORED in data["ignore_label"]:
            raise ValueError(
                f"the label {IGNORED} is one of the model's parts, but the data ignores it: pass "
                f"ignore_label={mapping.ignored} to the datamodule, as in training"
            )
        pairs = zip(data["part_names"], data["part_codes"], strict=True)
        matches = [_match_part(name, codes, mapping, indices) for name, codes in pairs]
    required = {part for parts in data["category_parts"] for part in parts}
    # The outputs of a model without codes run only up to the highest label that was sampled.
    if "part_codes" in model:
        required.update(data.get("file_parts", ()))
    if unknown := [data["part_names"][part] for part in sorted(required) if matches[part] is None]:
        raise ValueError(
            "the model was trained on other parts than this data has, so a score would be wrong. "
            f"It has no output for {', '.join(unknown)}. Model: {', '.join(names)}. "
            "Correct the datamodule's part_names, or add those labels to its ignore_label."
        )
    return [IGNORED if match is None else match for match in matches]


def _match_part(
    name: str, codes: Sequence[Label], model: PartMapping, indices: Mapping[Label, int]
) -> int | None:
    """Match by label if that contradicts no given name, and otherwise by name."""
    has_name = _is_named(name, codes)
    index, *others = {indices.get(code) for code in codes}
    if others:
        index = None
    if index is not None and (not has_name or index == IGNORED or model.names[index] == name):
        return index
    if (has_name or isinstance(codes[0], str)) and model.names.count(name) == 1:
        return model.names.index(name)
    return None if index is None or _is_named(model.names[index], model.codes[index]) else index


def _is_named(name: str, codes: Sequence[Label]) -> bool:
    return [name] != [str(code) for code in codes]
