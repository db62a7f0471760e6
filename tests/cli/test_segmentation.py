"""Every command, on labelled clouds."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

import lightning_pcaug
from lightning_pcaug.data.readers import ColumnSelection, read_geometry
from tests.cli.conftest import TINY, configure, parse_table, read_json, run_fit, run_pcaug
from tests.data.test_parts import build_labelled_data, make_labelled_scan, write_seg, write_shapenet

SOLIDS = ["--data.parts=true"]
TINY_SEGMENTER = "--model.classifier=tests.evaluation.components.TinySegmenter"
SURVEY = np.array([500_000.0, 4_000_000, 100])


@pytest.mark.parametrize(
    ("presets", "network"),
    [
        (["shapenetpart"], "PointNetSegmenter"),
        (["shapenetpart", "pointnet2"], "PointNet2Segmenter"),
        (["dgcnn", "cutmix-k", "shapenetpart"], "DGCNNSegmenter"),
        (["shapenetpart", "pointnext", "adaptpoint"], "PointNeXtSegmenter"),
        (["demo", "segmentation"], "PointNetSegmenter"),
    ],
)
def test_the_classifier_presets_give_their_segmenters(presets, network):
    configuration = configure(*(f"--config={name}" for name in presets))
    assert type(configuration.module.classifier).__name__ == network
    assert (
        configuration.module.classifier.head[-1].out_features == configuration.datamodule.num_parts
    )
    assert sorted(configuration.config["name"].split("+")) == sorted(presets)


def test_presets_and_data_that_are_incompatible_are_named():
    with pytest.raises(SystemExit, match="rscnn has no segmentation network"):
        run_fit("segmentation", "rscnn", flags=SOLIDS)
    with pytest.raises(SystemExit, match="mix_depth mixes between the stages of a Classifier"):
        run_fit("segmentation", "manifold-mixup", flags=SOLIDS)
    with pytest.raises(SystemExit, match="DGCNN labels whole clouds"):
        run_fit("segmentation", flags=[*SOLIDS, "--model.classifier=lightning_pcaug.DGCNN"])
    with pytest.raises(SystemExit, match="--config segmentation"):
        run_fit("dgcnn-small", flags=SOLIDS)
    with pytest.raises(SystemExit, match="has no part labels"):
        run_fit("segmentation", "dgcnn-small", flags=[])


def read_category_table(capsys):
    return parse_table(capsys.readouterr().out.partition("| part ")[0])


def test_shapenetpart_from_training_to_scores_and_pictures(capsys):
    flags = [f"--data.root={write_shapenet(Path('data'), 'hdf5')}", "--data.num_points=30"]
    presets = ["--config=shapenetpart", "--config=dgcnn-small", "--config=cutmix-k"]
    run = run_pcaug("fit", *presets, *flags, "--trainer.max_epochs=1", "--then_test=true")
    assert "Test instance mIoU" in capsys.readouterr().out
    checkpoint = f"--ckpt_path={run / 'checkpoints/best.ckpt'}"
    scores = read_json(run_pcaug("test", checkpoint) / "test.json")
    assert scores["per_category_miou"] == {"bag": pytest.approx(scores["test/instance_miou"])}
    assert read_category_table(capsys)["bag"]["shapes"] == "2"
    assert np.sum(scores["confusion"]) == 2 * 30  # The published protocol scores the sample.
    robustness = read_json(run_pcaug("robustness", checkpoint, "--drop=[100]") / "robustness.json")
    assert robustness["clean"] == pytest.approx(scores["test/instance_miou"])
    run_pcaug("preview", checkpoint)
    assert Path("preview.png").stat().st_size > 10_000
    capsys.readouterr()
    run_pcaug("compare", "runs")
    ((label, row),) = parse_table(capsys.readouterr().out).items()
    assert label == "shapenetpart+dgcnn-small+cutmix-k"
    assert row["test mIoU, %"] == f"{100 * scores['test/instance_miou']:.1f}"
    assert row["corrupted, %"] == f"{100 * robustness['corrupted']:.1f}"


def test_a_study_that_does_not_test_scores_robustness_on_validation(capsys):
    base = ["--config=segmentation", *TINY, *SOLIDS, TINY_SEGMENTER, "--seeds", "0"]
    run_pcaug(
        "study", *base, "--vary", "none", "edgeconv-augment", "--test=false", "--robustness=true"
    )
    output = capsys.readouterr().out
    assert all(
        {"best val mIoU, %", "val corrupted, %"} <= r.keys() for r in parse_table(output).values()
    )
    assert "val/instance_miou" in output.rpartition("Best on validation")[2]
    assert not {"test mIoU, %", "corrupted, %"} & parse_table(output)["none"].keys()


@pytest.fixture
def checkpoint():
    for name in "cup", "mug":
        Path("scans", name).mkdir(parents=True)
        for k in range(12):
            points, parts = make_labelled_scan(k + 100 * len(name) + (name == "mug") * 50)
            write_seg(Path("scans", name, f"{k}.xyz"), points, parts + 2 * (name == "mug"))
    data = ["--data=FolderDataModule", "--data.root=scans", "--data.part_labels=*.seg"]
    flags = ["--data.num_points=24", "--data.batch_size=4", "--trainer.max_epochs=8"]
    run = run_pcaug("fit", "--config=segmentation", "--config=dgcnn-small", *data, *flags)
    return run / "checkpoints/last.ckpt"


def test_scans_without_categories_need_none(capsys):
    build_labelled_data(Path("scans"), ".ply", ["train", "val", "test"])
    data = ["--data=FolderDataModule", "--data.root=scans", "--data.part_labels=label"]
    run = run_pcaug(
        "fit",
        "--config=segmentation",
        "--config=dgcnn-small",
        *data,
        "--data.num_points=24",
        "--trainer.max_epochs=1",
    )
    checkpoint = f"--ckpt_path={run / 'checkpoints/best.ckpt'}"
    capsys.readouterr()
    scores = read_json(run_pcaug("test", checkpoint) / "test.json")
    row = read_category_table(capsys)["shape"]
    assert (row["shapes"], row["mIoU, %"]) == ("5", f"{100 * scores['test/instance_miou']:.1f}")
    run_pcaug("predict", checkpoint, "scans/test/0.ply", "--output=out")
    assert set(read_labelled("out/0.ply")[1]) <= {1, 2}


def read_labelled(path):
    geometry = read_geometry(Path(path), ColumnSelection(label="part"))
    return geometry.vertices, geometry.parts[:, 0]


def test_predict_labels_every_point_in_its_own_order_and_coordinates(checkpoint):
    points, parts = make_labelled_scan(7, size=5000)
    points, parts = 20 * points + SURVEY, parts + 2
    points[17], parts[17] = np.nan, lightning_pcaug.IGNORED
    np.savetxt("new.csv", points, "%.17g", ",", header="x,y,z", comments="")
    boxes = [trimesh.creation.box([2, 0.5, 2]).apply_translation([0, y, 0]) for y in (3, -3)]
    (mesh := trimesh.util.concatenate(boxes)).export("new.off")
    command = ["predict", f"--ckpt_path={checkpoint}", "--output=out"]
    with pytest.raises(SystemExit, match=r"--category\), as one of cup, mug"):
        run_pcaug(*command, "new.csv")
    run_pcaug(*command, "new.csv", "new.off", "--category=mug")
    np.testing.assert_array_equal(read_labelled("out/new.csv")[0], points)
    np.testing.assert_array_equal(read_labelled("out/new.csv")[1], parts)
    assert read_labelled("out/new.ply")[1].tolist() == [3] * 8 + [4] * 8
    assert len(trimesh.load("out/new.ply").colors) == len(mesh.vertices)

    Path("scans/mug/bad.xyz").write_text("1 2")
    with pytest.raises(SystemExit, match=r"1 file.*\n.*bad\.xyz"):
        run_pcaug(*command, "scans")
    assert len(list(Path("out/mug").iterdir())) == 12
    np.testing.assert_array_equal(
        np.loadtxt("out/cup/3.xyz")[:, 3], np.loadtxt("scans/cup/3.seg", encoding="utf-8-sig")
    )
    with pytest.raises(SystemExit, match=r"cup/0\.xyz.*exist"):
        run_pcaug(*command, "scans")

    degrees = make_labelled_scan(7)[0] * [1e-5, 1e-5, 1] + [8, 47, 400]
    np.savetxt("map.csv", degrees, "%.17g", ",", header="lon,lat,alt", comments="")
    (result,) = lightning_pcaug.segment_files(checkpoint, "map.csv", "cup")
    np.testing.assert_array_equal(result.points, degrees)


def test_fine_tuning_keeps_the_outputs_of_shared_parts(capsys):
    run = run_fit("segmentation", "dgcnn-small", flags=SOLIDS)
    data = ["--data=ShapeNetPartDataModule", f"--data.root={write_shapenet(Path('data'), 'hdf5')}"]
    run_pcaug(
        "fit", f"--init_from={run / 'checkpoints/last.ckpt'}", *data, "--trainer.max_epochs=1"
    )
    assert (
        "Reinitialized: classifier.category.linear, classifier.head.2." in capsys.readouterr().out
    )


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.filterwarnings("error::UserWarning:torch.onnx")
def test_export_takes_the_category(suffix):
    checkpoint = run_fit("segmentation", flags=[*SOLIDS, TINY_SEGMENTER]) / "checkpoints/last.ckpt"
    run_pcaug("export", f"--ckpt_path={checkpoint}", f"--output=model{suffix}")
    points, category = torch.rand(5, 24, 3), torch.tensor([7, 0, 3, 3, 1])
    if suffix == ".pt2":
        logits = torch.export.load("model.pt2").module()(points, category)
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
        inputs = {"points": points.numpy(), "category": category.numpy()}
        logits = torch.from_numpy(session.run(None, inputs)[0])
        metadata = session.get_modelmeta().custom_metadata_map
        assert json.loads(metadata["category_parts"])[1] == [2, 3, 4]
    module = lightning_pcaug.ClassificationModule.load_from_checkpoint(checkpoint).eval()
    torch.testing.assert_close(logits, module(points, category), atol=1e-3, rtol=0)
