"""The examples of docs/scenes.md that import Pointcept and PyG, which are not dependencies."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.structures import pyg

PAGE = Path(__file__).parents[3] / "docs/scenes.md"


def run_example(library):
    (source,) = [x for x in re.findall(r"(?s)```py\n(.*?)```", PAGE.read_text()) if library in x]
    namespace = {}
    exec(source, namespace)
    return SimpleNamespace(**namespace)


def test_the_pointcept_example(monkeypatch):
    registry = SimpleNamespace(register_module=lambda: lambda cls: cls)
    module = SimpleNamespace(TRANSFORMS=registry)
    monkeypatch.setitem(sys.modules, "pointcept.datasets.transform", module)
    example = run_example("pointcept")
    coord, color, normal = np.random.default_rng(0).random((3, 500, 3), np.float32)
    sample = {"coord": coord, "color": color * 255, "normal": normal, "name": "scene0000_00"}
    sample["segment"] = np.zeros(500, np.int32)
    result = example.PcaugPreset(example.transform[0]["name"])(sample)
    collect = example.transform[-1]
    for key in (*collect["keys"], *collect["feat_keys"]):
        assert isinstance(result[key], np.ndarray)
        assert len(result[key]) == len(result["coord"])
    assert result["name"] == "scene0000_00"


def test_the_pyg_example(monkeypatch):
    for name in ("torch_geometric.data", "torch_geometric.loader"):
        monkeypatch.setitem(sys.modules, name, pyg)
    batch = run_example("torch_geometric").batch
    assert len(batch.pos) == len(batch.y) == len(batch.batch) == batch.ptr[-1] != 14_000
    assert len(batch.to_data_list()) == 4
