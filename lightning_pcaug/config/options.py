"""The settings of each command besides its model, data and trainer."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# The top-level settings that have nested settings.
SECTIONS = ("model", "data", "trainer", "wandb")
# In `--corruptions`, this name stands for the seven corruptions of ModelNet-C.
BENCHMARK = "benchmark"


class Option(NamedTuple):
    """A setting. Each use of the flag of one that `is_appended` adds items to its list."""

    type: Any
    default: Any
    help: str
    is_appended: bool = False


@dataclass
class WandbSettings:
    """Weights & Biases.

    Args:
        enabled: Log the configuration, metrics and clouds. Without a key the run is offline.
        project: The project.
        entity: The team or user; by default the key's own.
        group: The group; in a study, by default the study's name.
    """

    enabled: bool = False
    project: str = "lightning_pcaug"
    entity: str | None = None
    group: str | None = None


COMMON_OPTIONS = {
    "seed_everything": Option(bool | int, 0, "the seed of the weights, batch order and draws"),
    "ckpt_path": Option(str | None, None, "a checkpoint, with its settings"),
    "name": Option(str | None, None, "the run's name; by default its presets"),
}
TRAINING_OPTIONS = {
    "init_from": Option(str | None, None, "a checkpoint whose weights start a new run"),
    "freeze_encoder": Option(bool, False, "with --init_from, train only the head and new layers"),
    "monitor": Option(
        str | None, None, "the metric that selects best.ckpt; by default the task's primary metric"
    ),
    "monitor_mode": Option(
        Literal["min", "max"] | None, None, "min or max; by default the metric's own direction"
    ),
    "save_every_seconds": Option(float, 10.0, "the minimum interval between checkpoint writes"),
    "then_test": Option(bool, False, "test the best checkpoint, and draw some augmented clouds"),
}
ROBUSTNESS_OPTIONS = {
    "split": Option(Literal["test", "validation"], "test", "test, or validation while tuning"),
    "root": Option(
        str | None, None, "ModelNet-C's directory: score its files, not new corruptions"
    ),
    "corruptions": Option(
        list[str],
        [BENCHMARK],
        "benchmark or one of its seven, occlusion, rotate_z, rotate_so3, or your own transform "
        "with a value for each level: 'fog: mine.Fog density=0.1,0.2'",
        is_appended=True,
    ),
    "baseline": Option(str | None, None, "a run directory or robustness.json: mCE's reference"),
    "corruption_seed": Option(int, 0, "the seed of the corruptions"),
    "drop": Option(list[int], [100, 200], "salient points dropped per 1024; [] skips it"),
    "saliency_model": Option(
        str | None, None, "a checkpoint that selects those points; by default the one tested"
    ),
}
PREVIEW_OPTIONS = {
    "output": Option(
        str, "preview.png", "a new picture file; the default name is numbered if it exists"
    ),
    "count": Option(int, 6, "the number of clouds drawn, up to a batch"),
    "vary": Option(
        list[str] | None,
        None,
        "methods to draw on the same clouds, written as for pcaug study",
        is_appended=True,
    ),
}
COMMAND_OPTIONS = {
    "fit": COMMON_OPTIONS | TRAINING_OPTIONS,
    "validate": COMMON_OPTIONS,
    "test": COMMON_OPTIONS,
    "robustness": COMMON_OPTIONS | ROBUSTNESS_OPTIONS,
    "preview": COMMON_OPTIONS | PREVIEW_OPTIONS,
}


def is_mixed_precision(precision: object) -> bool:
    """Return whether the trainer's `precision` is a mixed one, under any of its spellings."""
    return str(precision) in ("16", "bf16") or str(precision).endswith("mixed")
