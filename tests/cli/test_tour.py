"""One short pass through each dependency."""

import ast
import csv
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
import trimesh
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import lightning_pcaug
from lightning_pcaug.data import load_clouds
from tests.cli.conftest import read_json, run_fit, run_pcaug
from tests.data.writers import POINT_WRITERS

ROOT = Path(__file__).parents[2]


def test_a_fit_is_logged_tested_exported_and_used_on_a_mesh():
    run = run_fit("pointnet", "cutmix-k", "wandb", flags=[])
    assert list(run.glob("wandb/offline-run-*/files/media/object3D/**/mix*"))
    checkpoint = run / "checkpoints/last.ckpt"
    tested = run_pcaug("test", "--ckpt_path", checkpoint)
    assert np.sum(read_json(tested / "test.json")["confusion"]) == 16
    assert (tested / "confusion.png").read_bytes().startswith(b"\x89PNG")

    trimesh.creation.box().export("box.obj")
    run_pcaug("predict", "--ckpt_path", checkpoint, "box.obj", "--output=classes.csv")
    with open("classes.csv", encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert row["class"] in lightning_pcaug.SyntheticShapesDataModule().class_names
    assert lightning_pcaug.export_model(checkpoint, "model.onnx").difference < 1e-3


def test_a_bad_value_is_named():
    with pytest.raises(SystemExit, match="p must be between 0 and 1"):
        run_fit("pointnet", "cutmix-k", flags=["--model.mixer.p=2"])


def test_a_directory_of_concave_meshes_is_prepared():
    for name in "one", "other":
        Path("shapes", name).mkdir(parents=True)
        for width in 3, 4, 5:
            outline = [(0, 0), (width, 0), (width, len(name)), (1.5, 1), (0, len(name))]
            vertices = "".join(f"v {x} {y} 0\n" for x, y in outline)
            Path("shapes", name, f"{width}.obj").write_text(vertices + "f 1 2 3 4 5\n")
    data = lightning_pcaug.FolderDataModule("shapes", num_points=32)
    assert data.load_shapes().points.shape == (6, 32, 3)


@pytest.mark.parametrize("name", ["points.laz", "compressed.pcd", "points.e57"])
def test_compressed_scans_are_read(name):
    points = np.random.default_rng(0).random((40, 3)).astype("f4")
    POINT_WRITERS[name](Path(name), points)
    np.save("points.npy", points)
    _, (cloud, plain) = load_clouds([name, "points.npy"], {"num_points": 16})
    assert cloud.numpy() == pytest.approx(plain.numpy(), abs=1e-3)


def list_imported_names(source):
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_all_that_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"] | {"dev": []}
    lines = [line for group in (project["dependencies"], *extras.values()) for line in group]
    requirements = list(map(Requirement, lines))
    declared = {canonicalize_name(name) for r in requirements for name in (r.name, *r.extras)}
    sources, providers = (ROOT / "lightning_pcaug").rglob("*.py"), packages_distributions()
    names = {name for source in sources for name in list_imported_names(source)}
    names -= {"lightning_pcaug", *sys.stdlib_module_names}
    assert {"torch", "trimesh"} <= names
    assert [
        name
        for name in names
        if declared.isdisjoint(map(canonicalize_name, providers.get(name, ())))
    ] == []
