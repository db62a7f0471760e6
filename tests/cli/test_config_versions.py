"""Configs and summaries state their format, and earlier formats keep their meaning."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

from tests.cli.conftest import STORED, parse_table, read_json, run_fit, run_pcaug

FORMAT_2_ARCHIVE = Path(__file__).parents[1] / "stored/format-2.tar.xz"


def resolve_config(capsys, path):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        run_pcaug("fit", "--config", path, "--print_config")
    return yaml.safe_load(capsys.readouterr().out)


def extract_format_2_config(run_name):
    with tarfile.open(FORMAT_2_ARCHIVE) as archive:
        member = next(
            member for member in archive if Path(member.name).match(f"{run_name}/*/config.yaml")
        )
        return yaml.safe_load(archive.extractfile(member))


def write_config_without_sampling(config):
    del config["data"]["init_args"]["sampling"]
    Path("edited.yaml").write_text(yaml.safe_dump(config))
    return "edited.yaml"


def test_a_new_config_without_sampling_is_still_new(capsys):
    run = run_fit()
    config = yaml.safe_load((run / "config.yaml").read_text())
    summary = read_json(run / "summary.json")
    assert config["format_version"] == summary["format_version"] == 4
    repeated = run_pcaug("fit", "--config", write_config_without_sampling(config))
    assert read_json(repeated / "summary.json") | {"minutes": 0} == summary | {"minutes": 0}

    (run / "summary.json").write_text(json.dumps(summary | {"format_version": 99}))
    Path("future.yaml").write_text("format_version: 99")
    for arguments in ["fit", "--config=future.yaml"], ["compare", run]:
        with pytest.raises(SystemExit, match=r"format_version 99.*upgrade"):
            run_pcaug(*arguments)


def test_a_format_1_config_keeps_its_sampling_and_split(capsys):
    data = resolve_config(capsys, min(STORED.glob("*/config.yaml")))["data"]["init_args"]
    assert (data["sampling"], data["split_by"]) == ("format-1", "listing")


def test_a_format_2_config_keeps_its_radius_and_preprocessing(capsys):
    path = write_config_without_sampling(extract_format_2_config("pointnet2"))
    config = resolve_config(capsys, path)
    data = config["data"]["init_args"]
    assert (data["sampling"], data["split_by"]) == (None, None)
    assert (data["standardise"], data["remove_outliers"]) == (False, False)
    assert data["noise_classes"] == []
    assert config["model"]["init_args"]["classifier"]["init_args"]["radius"] == 0.2
    Path("upgraded.yaml").write_text(yaml.safe_dump(config))
    assert resolve_config(capsys, "upgraded.yaml") == config


@pytest.mark.parametrize("name", ["pointnet2", "scans-segmentation"])
def test_retesting_a_format_2_run_follows_its_own_protocol(name, capsys):
    with tarfile.open(FORMAT_2_ARCHIVE) as archive:
        members = [m for m in archive if m.name.startswith((f"./runs/{name}/", "./scans/"))]
        archive.extractall(members=members, filter="data")
    (summary_path,) = Path("runs").rglob("summary.json")
    checkpoint = summary_path.parent / "checkpoints" / read_json(summary_path)["checkpoint"]
    flags = ["--data.root=scans"] if name.startswith("scans") else []
    run_pcaug("test", "--ckpt_path", checkpoint, "--trainer.accelerator=cpu", *flags)
    capsys.readouterr()
    run_pcaug("compare", "runs")
    assert [
        label for label in parse_table(capsys.readouterr().out) if "last.ckpt" not in label
    ] == [name]
