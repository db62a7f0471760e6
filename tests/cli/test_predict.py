"""`pcaug predict` with a classifier."""

import csv
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_pcaug as pc
from lightning_pcaug.evaluation.loading import load_model
from lightning_pcaug.serialization.metadata import METADATA_KEY
from tests.cli.conftest import run_pcaug
from tests.disk import limit_file_size
from tests.parts import build_trainer

CLASS_NAMES = [os.fsdecode("café".encode("latin-1")), "椅子"]


def write_scans(directory, count, intensity_scale=1):
    Path(directory).mkdir(parents=True)
    rng = np.random.default_rng(list(os.fsencode(Path(directory).name)))
    for index in range(count):
        np.save(f"{directory}/{index:04}.npy", rng.random((40, 4)) * [1, 1, 1, intensity_scale])
    return directory


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("training")
    for name in CLASS_NAMES:
        write_scans(root / "scans" / name, 6)
    data = pc.FolderDataModule(
        root / "scans",
        num_points=16,
        batch_size=4,
        columns=["x", "y", "z", "intensity"],
        features=["intensity"],
    )
    network = pc.DGCNN(2, 4, k=2, widths=[4], embedding=1024, head_widths=[])
    fit_trainer = build_trainer()
    fit_trainer.fit(pc.ClassificationModule(network), data)
    fit_trainer.save_checkpoint(root / "last.ckpt")
    return root / "last.ckpt"


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_bad_files_are_listed_and_the_other_rows_are_written(checkpoint):
    write_scans("scans", 35)
    expected = pc.predict_files(checkpoint, "scans", embeddings=True)
    Path("scans/0010-empty.xyz").touch()
    outputs = ["--output=out.csv", "--embeddings=out.npz"]
    with pytest.raises(SystemExit, match=r"(?s)2 file.*0010-empty\.xyz.*absent\.npy"):
        run_pcaug("predict", "--ckpt_path", checkpoint, "scans", "absent.npy", *outputs)
    rows = read_rows("out.csv")
    assert [row["file"] for row in rows] == [str(each.file) for each in expected]
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == pytest.approx([each.confidence for each in expected], abs=1e-4)
    with np.load("out.npz") as archive:
        assert archive["files"].tolist() == [row["file"] for row in rows]
        vectors = np.stack([each.embedding for each in expected])
        assert archive["embeddings"] == pytest.approx(vectors, abs=1e-5)


def test_no_output_is_written_if_no_file_is_usable(checkpoint):
    with pytest.raises(SystemExit, match=r"absent\.npy"):
        run_pcaug("predict", "--ckpt_path", checkpoint, "absent.npy", "--output=out.csv")
    assert not list(Path().iterdir())


def test_the_output_of_a_classifier_must_be_named_as_csv(checkpoint):
    with pytest.raises(SystemExit, match=r"must be a \.csv file, got classes\.xlsx"):
        run_pcaug("predict", "--ckpt_path", checkpoint, "scans", "--output=classes.xlsx")


def test_unlabelled_files_cannot_be_tested(checkpoint):
    with pytest.raises(SystemExit, match=r"has no labels.*pcaug predict"):
        run_pcaug("test", "--ckpt_path", checkpoint, "--data.root", write_scans("scans", 12))


def test_files_are_read_as_results_are_consumed(checkpoint):
    predictions = pc.stream_predictions(checkpoint, write_scans("scans", 8), batch_size=2)
    assert next(predictions).file == Path("scans/0000.npy")
    Path("scans/0007.npy").unlink()
    with pytest.raises(ValueError, match=r"0007\.npy"):
        list(predictions)


def test_embeddings_do_not_accumulate_in_memory(checkpoint, monkeypatch):
    def stream_large_embeddings(*_, **__):
        for index in range(200):
            yield pc.FileEmbedding(Path(f"{index}.npy"), "a", 1, np.full(50_000, index, "f4"))

    model = load_model(checkpoint, trust=False)
    monkeypatch.setattr("lightning_pcaug.evaluation.loading.load_model", lambda *_: model)
    monkeypatch.setattr(
        "lightning_pcaug.evaluation.prediction.stream_predictions", stream_large_embeddings
    )
    tracemalloc.start()
    run_pcaug("predict", "--ckpt_path", checkpoint, "scans", "--embeddings=out.npz")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    vectors = np.load("out.npz")["embeddings"]
    assert vectors[:, -1].tolist() == list(range(200))
    assert peak_bytes < vectors.nbytes / 10


@pytest.mark.parametrize("flags", [[], ["--embeddings=out/vectors.npz"]])
@pytest.mark.usefixtures("capsys")  # Keeps the progress bar in memory, outside the size limit.
def test_a_full_disk_leaves_no_file_to_block_the_rerun(checkpoint, flags):
    command = ["predict", "--ckpt_path", checkpoint, write_scans("scans", 20), *flags]
    with pytest.raises(SystemExit, match="File too large: 'out/"), limit_file_size(200):
        run_pcaug(*command, "--output=out/classes.csv")
    assert not list(Path("out").iterdir())
    run_pcaug(*command, "--output=out/classes.csv")
    assert len(read_rows("out/classes.csv")) == 20


def test_other_units_are_refused_until_they_are_converted(checkpoint):
    expected = pc.predict_files(checkpoint, write_scans("scans", 3))
    shutil.rmtree("scans")
    command = ["predict", "--ckpt_path", checkpoint, write_scans("scans", 3, 250)]
    with pytest.raises(SystemExit, match=r"intensity ranges from .*training split's.*input_scale"):
        run_pcaug(*command)
    run_pcaug(*command, "--input_scale={intensity: 4e-3}", "--output=out.csv")
    confidences = [float(row["confidence"]) for row in read_rows("out.csv")]
    assert confidences == pytest.approx([each.confidence for each in expected], abs=1e-4)
    with pytest.warns(UserWarning, match="unlike the training data"):
        run_pcaug(*command, "--allow_out_of_range=true")


def test_a_file_of_three_points_is_reported(checkpoint):
    np.savetxt("three.xyz", np.random.default_rng(0).random((3, 4)))
    with pytest.warns(
        UserWarning, match=r"three\.xyz:? is unlike the training data: it has 3 point"
    ):
        run_pcaug("predict", "--ckpt_path", checkpoint, "three.xyz")


def make_logits_overflow(content):
    for name, weight in content["state_dict"].items():
        if name.endswith("weight"):
            weight.mul_(1e30)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content.pop("state_dict"), "lacks state_dict"),
        (lambda content: content.pop("hyper_parameters"), "lacks hyper_parameters"),
        (
            lambda content: content[METADATA_KEY].pop("unserializable_arguments"),
            "lacks unserializable_arguments",
        ),
        (lambda content: content["hyper_parameters"].pop("classifier"), "lacks .*classifier"),
        (lambda content: content["state_dict"].pop("classifier.head.0.bias"), r"head\.0\.bias"),
        (make_logits_overflow, "logits hold NaN or infinity"),
    ],
)
def test_an_unusable_checkpoint_is_one_line_of_error(checkpoint, capsys, damage, message):
    content = torch.load(checkpoint)
    damage(content)
    torch.save(content, "damaged.ckpt")
    with pytest.raises(SystemExit, match=message) as raised:
        run_pcaug("predict", "--ckpt_path=damaged.ckpt", write_scans("scans", 2))
    assert "\n" not in str(raised.value)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("label", "expected"), enumerate(["café", "椅子"]))
def test_names_stay_text_in_the_csv(checkpoint, capsys, label, expected):
    content = torch.load(checkpoint)
    content["state_dict"]["classifier.head.0.bias"][label] = 1e4
    torch.save(content, "biased.ckpt")
    run_pcaug("predict", "--ckpt_path=biased.ckpt", write_scans(CLASS_NAMES[0], 1))
    assert capsys.readouterr().out.splitlines()[1] == rf"caf\xe9/0000.npy,{expected},1.0000"
