"""The presets, which stack by kind, so that their order on the command line does not matter."""

import functools
from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import yaml

from lightning_pcaug.config.names import Config, flatten_config
from lightning_pcaug.config.resolution import Layer, Source, resolve_settings

PRESET_DIRECTORY = Path(__file__).parents[1] / "configs"
# Each kind is a directory. Later kinds take precedence, and only "setting" can be repeated.
METHOD_KINDS = ("transform", "mixer", "generator")
PRESET_KINDS = ("data", "classifier", "task", *METHOD_KINDS, "scene-mixer", "setting")
PRESETS = {
    path.stem: path
    for kind in PRESET_KINDS
    for path in sorted((PRESET_DIRECTORY / kind).glob("*.yaml"))
}
PUBLISHED_GENERATORS = ("pointaugment", "edgeconv-augment", "edgeconv-hardness")
# The built-in module class that each component requires. Each accepts those before it too.
MODULE_CLASSES = {
    "classifier": "lightning_pcaug.ClassificationModule",
    "mixer": "lightning_pcaug.CutMixModule",
    "generator": "lightning_pcaug.AdversarialModule",
    "discriminator": "lightning_pcaug.AdaptPointModule",
}


def get_preset_kind(name: str) -> str:
    return PRESETS[name].parent.name


def format_preset_listing() -> str:
    """Return a line for each kind, with the names of its presets."""
    names = {kind: [n for n in PRESETS if get_preset_kind(n) == kind] for kind in PRESET_KINDS}
    return "\n".join(f"  {kind:12}{', '.join(names[kind])}" for kind in PRESET_KINDS)


def sort_presets(names: Iterable[str]) -> list[str]:
    """Return `names` in stacking order. Raises `ValueError` if the presets are incompatible."""
    names = set(names)
    ordered = [name for name in PRESETS if name in names]
    for kind in PRESET_KINDS[:-1]:
        same_kind = [name for name in ordered if get_preset_kind(name) == kind]
        if len(same_kind) > 1:
            raise ValueError(f"a run takes one {kind} preset, got {' and '.join(same_kind)}")
    if "published-loss" in names and not names & set(PUBLISHED_GENERATORS):
        raise ValueError(
            f"published-loss stacks on a generator preset: {' or '.join(PUBLISHED_GENERATORS)}"
        )
    if "robust" in names and "mixer" in map(get_preset_kind, names):
        raise ValueError("robust has its own mixer; --model.mixer replaces that")
    if "scene-mixer" in map(get_preset_kind, names) and "scenes" not in names:
        raise ValueError("mix3d, polarmix and lasermix stack on the preset scenes")
    return ordered


def read_preset_layers(names: Sequence[str]) -> tuple[list[Layer], list[Layer]]:
    """Return the layers of the fallbacks of the presets `names`, and those of the presets.

    A preset's `fallbacks` are the classifier and method to use if `names` has none. Its `with`
    maps other presets to settings that apply only in combination with them; a key `a+b` needs both.
    Those settings may replace the `fallbacks`.
    """
    fallbacks = _select_fallbacks(names)
    active = {*names, *fallbacks}
    tasks = (dict(flatten_config(_read_preset(name))).get("model.task") for name in active)
    if "lightning_pcaug.Segmentation" in tasks:
        active.add("segmentation")
    return (
        [layer for name in fallbacks for layer in _read_layers(name, Source.DEFAULT, active)],
        [layer for name in names for layer in _read_layers(name, Source.PRESET, active)],
    )


def stack_presets(names: Sequence[str]) -> Config:
    """Return the settings of the presets `names` as plain data, without their fallbacks."""
    _, layers = read_preset_layers(names)
    return resolve_settings(layers).to_plain()


@functools.cache
def _read_preset(name: str) -> Config:
    return yaml.safe_load(PRESETS[name].read_text())


def _read_layers(name: str, source: Source, active: set[str]) -> list[Layer]:
    conditional = _read_preset(name).get("with", {})
    if get_preset_kind(name) == "classifier" and "segmentation" in active - conditional.keys():
        raise ValueError(f"{name} has no segmentation network: choose another classifier")
    return [
        Layer(source, name, {k: v for k, v in block.items() if k not in ("fallbacks", "with")})
        for block in _list_blocks(name, active)
    ]


def _list_blocks(name: str, active: Collection[str]) -> list[Config]:
    """Return a preset, followed by the blocks of its `with` that apply."""
    preset = _read_preset(name)
    blocks = preset.get("with", {}).items()
    return [preset, *(block for key, block in blocks if set(key.split("+")) <= set(active))]


def _select_fallbacks(names: Sequence[str]) -> list[str]:
    candidates = []
    for name in names:
        candidates += ChainMap(*reversed(_list_blocks(name, names))).get("fallbacks", ())
    by_role = {_get_role(name): name for name in candidates}
    return [name for role, name in sorted(by_role.items()) if role not in map(_get_role, names)]


def _get_role(name: str) -> str:
    kind = get_preset_kind(name)
    return "method" if kind in METHOD_KINDS else kind
