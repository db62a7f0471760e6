"""The manual's reference pages are complete and current. `make docs` checks the links."""

import inspect
import os
import re
import runpy
from pathlib import Path

import pytest

import lightning_pcaug as pcaug
from lightning_pcaug.augment.base import Augmentation
from lightning_pcaug.config.presets import PRESETS, get_preset_kind, stack_presets

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
BASE_CLASSES = {
    *("Transform", "CoordinateTransform", "AffineTransform", "SelectionTransform"),
    *("Mixer", "Generator", "SamplingGenerator"),
}
# These apply another augmentation unchanged.
WRAPPERS = {"OrderPreserving", "FrozenGenerator"}


@pytest.fixture(scope="module")
def gallery():
    return runpy.run_path(str(DOCS / "scripts/gallery.py"))


def test_the_navigation_and_the_index_list_every_page():
    pages = {page.relative_to(DOCS).as_posix() for page in DOCS.glob("**/*.md")}
    navigation = re.findall(r'"docs/(\S+\.md)"', (ROOT / "zensical.toml").read_text())
    assert sorted(navigation) == sorted(pages)
    text = (DOCS / "index.md").read_text() + (DOCS / "api.md").read_text()
    assert pages - set(re.findall(r"\]\((\S+\.md)\)", text)) == {"index.md"}


def test_linked_files_exist_and_are_copied_to_the_site():
    """The strict build checks only links to pages and images."""
    commands = re.findall(r"cp -R (.*) build/site-source", (ROOT / "Makefile").read_text())
    copied_paths = [ROOT / name for name in " ".join(commands).split()]
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.glob("**/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#\s]+)", page.read_text()):
            target = Path(os.path.normpath(page.parent / link))
            assert target.is_file(), (page.name, link)
            assert any(map(target.is_relative_to, copied_paths)), (page.name, link)


def test_the_api_reference_lists_each_public_name_once():
    text = "".join(page.read_text() for page in DOCS.glob("api/*.md"))
    assert sorted(re.findall(r"(?m)^::: lightning_pcaug\.(.*)", text)) == pcaug.__all__


def test_the_commands_page_is_that_of_the_help():
    script = runpy.run_path(str(DOCS / "scripts/commands.py"))
    assert script["PAGE"].read_text() == script["render_page"](), "run make pages"


def test_the_presets_page_lists_each_preset_under_its_kind():
    listed = []
    for section in (DOCS / "presets.md").read_text().split("\n## ")[1:]:
        kind = section.splitlines()[0].lower().replace(" ", "-")
        listed += [(name, kind) for name in re.findall(r"(?m)^\| \[`(.*?)`\]", section)]
    assert sorted(listed) == sorted((name, get_preset_kind(name)) for name in PRESETS)


@pytest.mark.parametrize("name", [n for n in PRESETS if get_preset_kind(n) == "classifier"])
def test_the_presets_page_has_the_optimizer_settings(name):
    model = stack_presets([name])["model"]
    optimizer = model["optimizer"]["class_path"].removeprefix("torch.optim.")
    arguments = model["optimizer"]["init_args"]
    values = optimizer, arguments["lr"], arguments["weight_decay"], model.get("label_smoothing", 0)
    row = re.search(rf"(?m)^\| \[`{name}`\].*", (DOCS / "presets.md").read_text())[0]
    assert row.endswith(f"| {' | '.join(map(str, values))} |")


def test_the_gallery_shows_every_augmentation(gallery):
    classes = {name for name in pcaug.__all__ if inspect.isclass(getattr(pcaug, name))}
    augmentations = {name for name in classes if issubclass(getattr(pcaug, name), Augmentation)}
    entries = gallery["ENTRIES"]
    assert augmentations - {entry.api_name for entry in entries} == BASE_CLASSES | WRAPPERS
    corruptions = [entry.title for entry in entries if entry.api_name == "corrupt"]
    assert corruptions == list(pcaug.CORRUPTIONS)


def test_the_gallery_page_and_pictures_are_those_of_the_entries(gallery):
    assert gallery["PAGE"].read_text() == gallery["render_page"](), "run make pages"
    expected = {DOCS / entry.picture for entry in gallery["ENTRIES"]}
    assert set(DOCS.glob("gallery/*")) == expected, "run make gallery"
