"""The pooled features of files."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_pcaug as pc
from lightning_pcaug.data import load_clouds
from tests.cli.conftest import run_fit, run_pcaug


@pytest.fixture
def scans():
    Path("scans").mkdir()
    for seed, name in enumerate(["=a", "b", "ü"]):
        np.save(f"scans/{name}.npy", np.random.default_rng(seed).random((50, 3)))
    return "scans"


def test_embeddings_are_what_the_head_reads(scans):
    checkpoint = run_fit("pointnet", flags=[]) / "checkpoints/last.ckpt"
    flags = ["--output=classes.csv", "--embeddings=new/vectors.npz"]
    run_pcaug("predict", "--ckpt_path", checkpoint, scans, *flags)
    module = pc.ClassificationModule.load_from_checkpoint(checkpoint).eval()
    files, clouds = load_clouds(scans, module.preprocessing)
    with np.load("new/vectors.npz") as stored:
        saved = dict(stored)
    assert list(saved["files"]) == list(map(str, files))
    vectors = torch.from_numpy(saved["embeddings"])
    assert vectors.shape == (3, 1024)
    torch.testing.assert_close(vectors, module.prediction(clouds).features)
    torch.testing.assert_close(module.classifier.head(vectors), module(clouds))
    with open("classes.csv", encoding="utf-8-sig") as file:
        assert [row["class"] for row in csv.DictReader(file)] == list(saved["classes"])

    plain = pc.predict_files(module, scans, batch_size=2)
    with_embeddings = pc.predict_files(module, scans, batch_size=2, embeddings=True)
    assert [each[:3] for each in with_embeddings] == plain
    assert np.stack([each.embedding for each in with_embeddings]) == pytest.approx(
        vectors.numpy(), abs=1e-5
    )


def test_a_network_without_features_raises_an_error_with_the_remedy(scans):
    checkpoint = run_fit("pointnet") / "checkpoints/last.ckpt"
    with pytest.raises(SystemExit, match=r"TinyNet gives no embeddings.*Prediction\("):
        run_pcaug(
            "predict", "--ckpt_path", checkpoint, scans, "--embeddings=v.npz", "--output=c.csv"
        )
    assert not list(Path().glob("*.*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--embeddings=mine.npz"], "exists"),
        (["--embeddings", "chair.off"], r"ends in \.npz"),
        (["--embeddings=v.npz", "--output=./v.npz"], "different files"),
    ],
)
def test_no_file_is_overwritten(flags, message):
    Path("mine.npz").write_text("mine")
    with pytest.raises(SystemExit, match=message):
        run_pcaug("predict", "--ckpt_path=absent.ckpt", "scans", *flags)
    assert Path("mine.npz").read_text() == "mine"
