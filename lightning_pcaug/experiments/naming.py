"""Keeps a run's name, which is made of preset names, true to the settings that it ran with."""

from lightning_pcaug.config.presets import PRESETS, get_preset_kind, stack_presets
from lightning_pcaug.experiments.settings import flatten_settings
from lightning_pcaug.experiments.storage import Settings

# The component that a preset of each kind selects.
COMPONENT_BY_KIND = {kind: f"model.{kind}" for kind in ("classifier", "mixer", "generator")}
COMPONENT_BY_KIND["scene-mixer"] = "data.mixer"


def list_presets(name: str) -> list[str]:
    """Return the words of `name` that are presets."""
    return [word for word in name.replace("+", " ").split() if word in PRESETS]


def get_preset_settings(preset: str) -> Settings:
    return flatten_settings(stack_presets([preset]))


def correct_name(name: str, settings: Settings) -> str:
    """Replace each preset in `name` whose component `settings` overrides by the class in use."""
    groups = [
        "+".join(_correct_word(word, settings) for word in group.split("+"))
        for group in name.split(" ")
    ]
    return " ".join(groups)


def _correct_word(word: str, settings: Settings) -> str:
    if word not in PRESETS:
        return word
    kind, preset = get_preset_kind(word), get_preset_settings(word)
    if kind == "transform":
        expected, actual = preset["model.transforms"], settings.get("model.transforms", "[]")
        is_in_use = actual == expected or (expected != "[]" and expected.strip("[]") in actual)
        return word if is_in_use else f"transforms={actual}"
    if not (component := COMPONENT_BY_KIND.get(kind)):
        return word
    expected, actual = preset[component], settings.get(component)
    if actual not in (expected, f"{expected}Segmenter"):
        return actual or f"no-{kind}"
    # Another `mode` is another method, whereas numeric arguments only tune the same one.
    mode = settings.get(f"{component}.mode")
    return word if preset.get(f"{component}.mode", mode) == mode else f"{expected}-{mode}"
