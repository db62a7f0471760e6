"""From a directory of scans to a score and a prediction, in Python and on the command line."""

import csv
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from lightning_pcaug import ClassificationModule, FolderDataModule, predict_files
from lightning_pcaug.data.preprocessing import normalise
from lightning_pcaug.serialization.metadata import METADATA_KEY
from tests.cli.conftest import TINY_NET, read_json, run_pcaug
from tests.data.samples import POINTS, format_rows, write_file
from tests.data.scans import PooledLinear
from tests.data.test_selection import CustomDataModule, centre_points
from tests.data.test_splits import build_data, get_split_numbers, write_numbered_scans
from tests.data.writers import POINT_WRITERS
from tests.parts import TinyNet, build_trainer

STORED = Path(__file__).parents[1] / "modules/stored"
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
POOLED_NET = "--model.classifier=tests.data.scans.PooledLinear"
LEAK = r"split holds \d+ shape\(s\) that this checkpoint trained on"


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def root(tmp_path):
    return write_numbered_scans(
        write_numbered_scans(tmp_path / "root", "desk", range(1, 21)), "lamp", range(21, 41)
    )


class RecordingModule(ClassificationModule):
    """Notes the numbers of the scans that it is tested on."""

    def test_step(self, batch, batch_idx):
        self.tested.update(np.ptp(batch[0][..., 0].numpy(), axis=1).round().tolist())
        return super().test_step(batch, batch_idx)


def fit_and_save(data, module_class=ClassificationModule):
    module, fitter = module_class(TinyNet(2)), build_trainer()
    fitter.fit(module, data)
    fitter.save_checkpoint("mine.ckpt")
    return module


def write_scan(path, colour, rng):
    points = rng.normal(size=(rng.integers(20, 300), 3)).astype("f4")
    path.parent.mkdir(parents=True, exist_ok=True)
    colours = np.array(colour) + rng.integers(0, 50, points.shape)
    POINT_WRITERS[path.name.partition("-")[2]](path, points, colours)


def test_coloured_scans_of_different_sizes_train_and_predict_on_the_command_line():
    rng, colours = np.random.default_rng(0), {"ripe": [200, 0, 0], "unripe": [0, 200, 0]}
    formats = ["binary.ply", "compressed.pcd", "points.laz", "points.e57", "points.csv"]
    for name, colour in colours.items():
        for number in range(10):
            write_scan(Path(f"scans/{name}/{number}-{formats[number % 5]}"), colour, rng)
        write_scan(Path(f"new/{name}-points.glb"), colour, rng)
    data = ["--data=FolderDataModule", "--data.root=scans", "--data.features=[colour]"]
    sizes = ["--data.num_points=32", "--data.pool_points=48", "--data.batch_size=8"]
    others = ["--data.balance=loss", "--trainer.max_epochs=6", "--model.optimizer.lr=0.2"]
    run = run_pcaug("fit", "--config=cutmix-k", POOLED_NET, *data, *sizes, *others, *QUIET)
    checkpoint = f"--ckpt_path={run}/checkpoints/last.ckpt"
    assert read_json(run_pcaug("test", checkpoint) / "test.json")["test/accuracy"] == 1
    run_pcaug("predict", checkpoint, "new", "--output=out.csv")
    write_file(Path("raw.bin"), np.hstack([POINTS, [[0, 220, 0]] * 40]).astype("f4").tobytes())
    run_pcaug("predict", checkpoint, "raw.bin", "--columns=x,y,z,r,g,b", "--output=raw.csv")
    lines = (Path(name).read_text("utf-8-sig").splitlines() for name in ("out.csv", "raw.csv"))
    actual = [row["class"] for table in lines for row in csv.DictReader(table)]
    assert actual == ["ripe", "unripe", "unripe"]


@pytest.mark.parametrize("command", ["test", "validate", "robustness", "fit"])
def test_commands_refuse_another_seeds_split(root, command):
    data = ["--data=FolderDataModule", f"--data.root={root}", "--data.num_points=3"]
    run = run_pcaug("fit", TINY_NET, *data, "--trainer.max_epochs=1", *QUIET)
    arguments = [
        command,
        f"--ckpt_path={run}/checkpoints/last.ckpt",
        "--trust_checkpoint=true",
        *QUIET,
    ]
    with pytest.raises(SystemExit, match=f"{LEAK}.*use seed=0"):
        run_pcaug(*arguments, "--data.seed=1")
    assert len(list(Path("runs").rglob("config.yaml"))) == 1


def test_python_refuses_another_seeds_split_however_it_is_passed(root):
    module, other = fit_and_save(build_data(root)), build_data(root, seed=1)
    for attempt in (
        lambda: build_trainer().test(module, other),
        lambda: build_trainer().test(module, [build_data(root, seed=1).test_dataloader()]),
        lambda: build_trainer().validate(
            ClassificationModule.load_from_checkpoint("mine.ckpt", classifier=TinyNet(2)), other
        ),
        lambda: build_trainer().test(
            ClassificationModule(TinyNet(2)), other, ckpt_path="mine.ckpt"
        ),
        lambda: build_trainer(max_epochs=2).fit(module, other, ckpt_path="mine.ckpt"),
        lambda: build_trainer().fit(module, other),
    ):
        with pytest.raises(ValueError, match=LEAK):
            attempt()
    assert "test/accuracy" in build_trainer().test(module, build_data(root).train_dataloader())[0]
    module.split_record = None
    assert "test/accuracy" in build_trainer().test(module, other)[0]


@pytest.mark.parametrize("by_path", [False, True])
def test_a_changed_directory_is_tested_on_no_shape_that_trained(tmp_path, by_path):
    root = write_numbered_scans(
        write_numbered_scans(tmp_path / "root", "desk", range(1, 6)), "lamp", range(6, 11)
    )
    data = build_data(root, test_fraction=0.01)
    module, tested = fit_and_save(data, RecordingModule), get_split_numbers(data, "test")
    write_numbered_scans(root, "desk", range(11, 40))
    (root / "lamp/6.xyz").rename(root / "lamp/z.xyz")
    if by_path:
        module = RecordingModule(TinyNet(2))
    module.tested = set()
    build_trainer().test(
        module, build_data(root, test_fraction=0.01), "mine.ckpt" if by_path else None
    )
    assert module.tested & set(range(11)) == tested


def test_a_format_1_checkpoint_keeps_its_split_and_sampling_through_resuming(tmp_path):
    root = write_numbered_scans(
        write_numbered_scans(tmp_path / "root", "desk", range(10, 20)), "lamp", range(20, 30)
    )
    fit_and_save(build_data(root, split_by="listing"), RecordingModule)
    checkpoint = torch.load("mine.ckpt")
    checkpoint[METADATA_KEY]["format_version"] = 1
    del checkpoint[METADATA_KEY]["split_record"]
    torch.save(checkpoint, "old.ckpt")
    resumer = build_trainer(max_epochs=2)
    resumer.fit(RecordingModule(TinyNet(2)), build_data(root), ckpt_path="old.ckpt")
    resumer.save_checkpoint("resumed.ckpt")
    data = build_data(root)
    for path in ("old.ckpt", "resumed.ckpt"):
        module = RecordingModule(TinyNet(2))
        module.tested = set()
        build_trainer().test(module, data, ckpt_path=path)
        assert module.tested == {14, 16, 22, 29}  # as the release that wrote format 1 draws them
        assert data.settings.sampling == "format-1"
    retrained = fit_and_save(data)
    assert (retrained.split_record["by"], retrained.preprocessing["sampling"]) == (
        "shape",
        "farthest",
    )


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (STORED / "format-1-rscnn+cutmix-k.yaml", [], ["format-1", "listing"]),
        (
            STORED / "format-1-rscnn+cutmix-k.yaml",
            ["--data.sampling=random"],
            ["random", "listing"],
        ),
        ("by-hand.yaml", [], ["farthest", "shape"]),
    ],
)
def test_a_config_saved_in_format_1_keeps_its_meaning(config, flags, expected):
    arguments = {"train_per_class": 3, "test_per_class": 1, "num_points": 8, "seed": 0}
    data = {"class_path": "SyntheticShapesDataModule", "init_args": arguments}
    Path("by-hand.yaml").write_text(yaml.safe_dump({"data": data}))
    for _ in range(2):  # The config that the run saves must say the same.
        run = run_pcaug(
            "fit", "--config", config, TINY_NET, *flags, "--trainer.max_epochs=1", *QUIET
        )
        record = torch.load(run / "checkpoints/last.ckpt")[METADATA_KEY]
        assert [record["preprocessing"]["sampling"], record["split_record"]["by"]] == expected
        config, flags = run / "config.yaml", []


def test_prediction_keeps_absolute_size(tmp_path):
    rng = np.random.default_rng(0)
    for name, scale in [("small", 0.3), ("big", 3)]:
        for directory in (*(f"root/{name}/{number}" for number in range(16)), f"new/{name}"):
            write_file(tmp_path / f"{directory}.csv", format_rows(rng.normal(size=(30, 3)) * scale))
    data = FolderDataModule("root", num_points=16, batch_size=8, normalise=False)
    module = ClassificationModule(PooledLinear(3), optimizer=partial(torch.optim.Adam, lr=0.3))
    build_trainer(max_epochs=8, limit_train_batches=1.0).fit(module, data)
    assert [actual.class_name for actual in predict_files(module, "new")] == ["big", "small"]


def test_prediction_refuses_a_subclass_that_keeps_size_without_saying_so():
    class Named(CustomDataModule):
        class_names = ("small", "big")

    file = write_file(Path("new.csv"), format_rows())
    assert len(predict_files(fit_and_save(Named(normalise, val_fraction=0)), file)) == 1
    module = fit_and_save(Named(centre_points, val_fraction=0))
    with pytest.raises(ValueError, match=r"not scaled to the unit ball.*normalise=False"):
        predict_files(module, file)
