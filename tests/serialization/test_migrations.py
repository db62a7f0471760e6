"""Migrations that the archives in tests/stored do not exercise."""

import subprocess
import sys

import pytest

import lightning_pcaug as pcaug
from lightning_pcaug.serialization.metadata import METADATA_KEY
from lightning_pcaug.serialization.migrations import migrate_config
from tests.serialization.conftest import (
    assert_same_weights,
    build_network,
    fit_and_save,
    load,
    rewrite,
    save,
    specify,
)
from tests.serialization.test_overrides import OwnHead

# What format 3 stored for the head that `OwnHead` assigns.
HEAD_DIGEST = "122dc80789fc5c77"


def rewrite_as_format_3(path, edits):
    def edit_checkpoint(checkpoint):
        metadata = checkpoint[METADATA_KEY]
        for key in "attribute_overrides", "generator_overrides", "forward_hook_counts":
            del metadata[key]
        metadata |= {"format_version": 3, "edits": edits}
        metadata["absent"] = metadata.pop("unserializable_arguments")

    return rewrite(path, edit_checkpoint)


def test_attribute_overrides_of_format_3_are_applied():
    module = OwnHead(build_network())
    edits = {
        "classifier.head": {"unknown": HEAD_DIGEST},
        "mixer": {"part": specify("lightning_pcaug.RSMix")},
        "mixer.p": {"value": 0.9},
    }
    loaded = load(rewrite_as_format_3(save(module), edits))
    assert (type(loaded.mixer), loaded.mixer.p) == (pcaug.RSMix, 0.9)
    assert_same_weights(loaded, module)
    with pytest.raises(ValueError, match=r"classifier=\.\.\."):
        load(rewrite_as_format_3(save(module), {"classifier.head": {"unknown": "0" * 16}}))


def test_a_latin_1_class_name_of_format_2_is_decoded():
    def edit_checkpoint(checkpoint):
        checkpoint[METADATA_KEY]["format_version"] = 2
        checkpoint[METADATA_KEY]["class_names"][0] = b"caf\xe9".decode(errors="surrogateescape")

    path = rewrite(fit_and_save(pcaug.ClassificationModule(build_network())), edit_checkpoint)
    assert load(path).class_names[0] == "café"


@pytest.mark.parametrize(
    ("version", "others", "expected_name"),
    [
        (3, {"up": "z", "test_fraction": 0.2}, "keep_split_duplicates"),
        (3, {}, "published"),  # another datamodule's own argument
        (4, {"up": "z", "test_fraction": 0.2}, "published"),
    ],
)
def test_published_is_renamed_in_stored_configs_only(version, others, expected_name):
    config = {"format_version": version, "data": specify("mine.Data", published=True, **others)}
    migrated = migrate_config(config, "config.yaml")
    assert migrated["data"]["init_args"] == {expected_name: True, **others}


def test_migrations_import_without_torch():
    script = (
        "import sys, lightning_pcaug.serialization.migrations; sys.exit('torch' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=pcaug.__path__[0] + "/..").returncode
        == 0
    )
