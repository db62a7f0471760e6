import json
import re
import sys
from pathlib import Path

import pytest
import trimesh

import tests.parts  # noqa: F401  (a checkpoint may only name classes that are imported)
from lightning_pcaug.cli import main
from lightning_pcaug.cli.parser import parse_command_line
from lightning_pcaug.config.configuration import Configuration

TINY = [
    "--data=SyntheticShapesDataModule",
    "--data.train_per_class=3",
    "--data.test_per_class=2",
    "--data.val_fraction=0.3",
    "--data.num_points=24",
    "--data.batch_size=8",
    "--trainer.max_epochs=1",
    "--trainer.accelerator=cpu",
    "--trainer.enable_progress_bar=false",
    "--trainer.enable_model_summary=false",
    "--trainer.log_every_n_steps=1",
]
TINY_NET = "--model.classifier=tests.parts.TinyNet"
# Run directories that release 0.1.0 wrote, without their checkpoints. Never regenerate them.
STORED = Path(__file__).parent / "stored/format-1"


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")


def run_pcaug(*arguments):
    """Run a command, and return the run directory that it created, if any."""
    before = set(Path().rglob("config.yaml"))
    main(list(map(str, arguments)))
    created = set(Path().rglob("config.yaml")) - before
    return min((path.parent for path in created), default=None)


def run_fit(*presets, flags=(TINY_NET,)):
    return run_pcaug("fit", *(f"--config={name}" for name in presets), *TINY, *flags)


def configure(*arguments, command="fit"):
    return Configuration(command, parse_command_line(command, list(map(str, arguments))))


def read_json(path):
    return json.loads(path.read_text())


def capture_usage_error(capsys, *arguments):
    """Return the one line with which a command refuses `arguments`."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"^2$"):
        run_pcaug(*arguments)
    (line,) = capsys.readouterr().err.splitlines()
    return line


def parse_table(text):
    """Return the rows of a printed comparison, by label and then by column."""
    lines = [re.sub(r"\\(.)", r"\1", line) for line in text.splitlines() if line.startswith("| ")]
    header, _, *rows = ([cell.strip() for cell in line[2:-2].split(" | ")] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def write_mesh_directory(*classes):
    """Write six meshes for each class, and return the flags that select them."""
    for name in classes:
        Path("meshes", name).mkdir(parents=True)
        for k in range(6):
            mesh = trimesh.creation.box([1, 1, 1 + k] if name == classes[0] else [9, 1 + k, 0.1])
            mesh.export(f"meshes/{name}/{k}.stl")
    return ["--data=FolderDataModule", "--data.root=meshes"]
