import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch
from matplotlib.image import imread

from lightning_pcaug import SyntheticSceneDataModule, segment_files
from lightning_pcaug.data.scenes import preparation
from tests.cli.conftest import (
    _use_empty_directory,  # noqa: F401
    configure,
    read_json,
    run_pcaug,
)
from tests.experiments.conftest import start_process, wait_for_exit
from tests.scenes.helpers import (
    build_data,
    build_trainer,
    fit_module,
    generate_tile,
    write_las,
    write_tiles,
)

SHORT_RUN = [
    "--data.grid_size=0.5",
    *("--data.num_points=256", "--data.steps_per_epoch=3", "--trainer.max_epochs=1"),
    *("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
]
HEIGHT_NET = "--model.classifier=tests.scenes.helpers.HeightNet"


def fit_tiles(*flags):
    write_tiles(Path("tiles"))
    run = run_pcaug("fit", "--config=scenes", "--data.root=tiles", *SHORT_RUN, *flags)
    return run / "checkpoints/best.ckpt"


def test_the_test_command_scores_the_labels_that_predict_writes():
    checkpoint = fit_tiles(
        "--config=dela-small", "--data.label_column=classification", "--data.ignore_label=0"
    )
    scores = read_json(run_pcaug("test", "--ckpt_path", checkpoint) / "test.json")
    run_pcaug("predict", "--ckpt_path", checkpoint, "tiles/test/c.las", "--output=labelled.laz")
    truth, predicted = (laspy.read(x).classification for x in ("tiles/test/c.las", "labelled.laz"))
    expected = [[np.sum((truth == a) & (predicted == b)) for b in (2, 6)] for a in (2, 6)]
    assert scores["confusion"] == expected
    assert scores["per_part_iou"].keys() == {"2", "6"}


@pytest.mark.parametrize("point_format", [1, 6])
def test_predict_sets_the_classification_and_keeps_everything_else(point_format):
    checkpoint, (xyz, codes) = fit_tiles(HEIGHT_NET), generate_tile(5)
    index = np.arange(len(xyz))
    fields = {"gps_time": index / 7, "intensity": index, "synthetic": index % 2}
    old_codes = np.where(index < 3, 7, 1)
    write_las(Path("survey.laz"), xyz, old_codes, point_format=point_format, **fields)
    flags = "--output=labelled.laz", "--picture=top.png"
    with pytest.warns(match="excluded 3 point"):
        run_pcaug("predict", "--ckpt_path", checkpoint, "survey.laz", *flags)
    source, output = laspy.read("survey.laz"), laspy.read("labelled.laz")
    np.testing.assert_array_equal(output.classification, np.where(index < 3, 7, codes))
    for name in set(source.point_format.dimension_names) - {"classification"}:
        np.testing.assert_array_equal(output[name], source[name])
    assert output.header.vlrs[0].record_data_bytes() == source.header.vlrs[0].record_data_bytes()
    np.testing.assert_array_equal(output.header.offsets, source.header.offsets)
    assert imread("top.png").std() > 0.1


def test_any_format_is_labelled_in_its_own_order(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_SLAB_SIZE", 500)
    module, _ = fit_module(build_data(write_tiles(tmp_path), features=[]))
    xyz, codes = generate_tile(5)
    xyz[7], codes[7] = np.nan, -1
    np.save("survey.npy", xyz)
    with pytest.warns(match="dropped 1 row"):
        (result,) = segment_files(module, "survey.npy")
    np.testing.assert_array_equal(result.parts, codes)


@pytest.mark.parametrize("count", [1, 3])
def test_a_scan_of_a_few_points_is_labelled_with_a_warning(count):
    checkpoint, (xyz, codes) = fit_tiles(HEIGHT_NET), generate_tile(5)
    write_las(Path("few.las"), xyz[:count], codes[:count])
    with pytest.warns(match="repeated to fill a crop"):
        run_pcaug("predict", "--ckpt_path", checkpoint, "few.las", "--output=o", "--picture=a.png")
    assert laspy.read("o/few.las").confidence.min() >= 0.5


def test_codes_that_the_point_format_cannot_hold_leave_the_classification_unchanged():
    xyz, codes = generate_tile(5)
    write_las(Path("tiles/train/wires.las"), xyz, codes + 62)
    checkpoint = fit_tiles(HEIGHT_NET)
    write_las(Path("old.las"), xyz, codes, point_format=1)
    with pytest.warns(match="holds codes up to 31"):
        run_pcaug("predict", "--ckpt_path", checkpoint, "old.las", "--output=new.las")
    np.testing.assert_array_equal(laspy.read("new.las").classification, codes)


def test_a_partial_test_is_not_reported_as_every_point(tmp_path):
    data = build_data(write_tiles(tmp_path, ["a", "test/b", "test/c"]))
    module, trainer = fit_module(data, limit_test_batches=1)
    with pytest.warns(match="sampled points only"):
        (scores,) = trainer.test(module, data, verbose=False)
    assert "test/sampled_part_miou" not in scores


def compare_scores_of_two_processes():
    torch.set_num_threads(1)
    data = build_data(write_tiles(Path("tiles"), ["a", "test/b"]))
    module, _ = fit_module(data, devices=2, strategy="ddp_fork")
    (actual,) = build_trainer(devices=2, strategy="ddp_fork").test(module, data)
    (expected,) = build_trainer().test(module, data)
    assert actual["test/part_miou"] == pytest.approx(expected["test/part_miou"], abs=1e-6)
    assert "test/sampled_part_miou" in actual


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_two_processes_train_and_score_fewer_scans_than_processes():
    assert wait_for_exit(start_process(compare_scores_of_two_processes)) == 0


def test_presets_select_the_augmentation():
    def get_init_args(*presets):
        config = configure(*(f"--config={name}" for name in ("demo", "scenes", *presets))).config
        return config["model"]["init_args"], config["data"]["init_args"]

    model, data = get_init_args()
    assert model["classifier"]["class_path"] == "lightning_pcaug.DeLASegmenter"
    assert model["transforms"][0]["class_path"] == "lightning_pcaug.RotateUp"
    assert data["mixer"] is None
    assert get_init_args("none")[0]["transforms"] == []
    for preset, name in ("mix3d", "Mix3D"), ("polarmix", "PolarMix"), ("lasermix", "LaserMix"):
        assert get_init_args(preset)[1]["mixer"]["class_path"] == f"lightning_pcaug.{name}"
    with pytest.raises(SystemExit, match="stack on the preset scenes"):
        run_pcaug("fit", "--config=mix3d")


def test_the_command_line_scores_a_checkpoint_of_the_built_in_tiles():
    _, trainer = fit_module(SyntheticSceneDataModule(num_points=2048, steps_per_epoch=1))
    trainer.save_checkpoint("model.ckpt")
    assert SyntheticSceneDataModule.load_from_checkpoint("model.ckpt").steps_per_epoch == 1
    run = run_pcaug("test", "--ckpt_path=model.ckpt", HEIGHT_NET, "--trainer.accelerator=cpu")
    scores = read_json(run / "test.json")
    assert scores["per_part_iou"].keys() == {"car", "ground", "tree", "building"}
    assert np.sum(scores["confusion"]) == 8 * 60**2
