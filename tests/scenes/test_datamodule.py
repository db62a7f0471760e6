import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_pcaug import LaserMix, Mix3D, PolarMix, SceneDataModule, UnusableFilesError
from lightning_pcaug.data.cache import entries
from lightning_pcaug.data.scenes import cache
from tests.scenes.helpers import (
    HeightNet,
    build_data,
    build_trainer,
    fit_module,
    generate_tile,
    write_las,
    write_tiles,
)

SENSOR = (0, 0, 0)


def list_split_files(loader):
    return sorted(region.source.file.stem for region in loader.regions)


def count_labelled_points(loader):
    return sum(int((parts >= 0).sum()) for _, parts in loader)


def test_batches_have_return_numbers_heights_and_merged_labels(tmp_path):
    xyz, codes = generate_tile()
    write_las(tmp_path / "a.las", xyz, np.where(codes == 2, np.arange(len(codes)) % 3 * 2, codes))
    data = build_data(tmp_path, ignore_label=0, part_names={2: "ground", 4: "ground"})
    points, parts = next(iter(data.train_dataloader()))
    assert points.shape == (4, 256, 8)
    assert data.data_metadata.channels[3:6] == ("return_number", "number_of_returns", "intensity")
    assert data.data_metadata.part_layout["part_codes"] == [[2, 4], [6]]
    assert parts.unique().tolist() == [-1, 0, 1]
    assert points[parts == 1][:, -1].min() > points[parts == 0][:, -1].max()


def test_validation_by_area_is_disjoint_from_training(tmp_path):
    xyz, codes = generate_tile(size=40, count=6000)
    write_las(tmp_path / "a.las", xyz, np.where(xyz[:, 0] > 16.01, 9, codes))
    data = build_data(tmp_path, val_fraction=0.08, steps_per_epoch=30)
    assert all((parts < 2).all() for _, parts in data.train_dataloader())
    expected = len(np.unique(xyz[xyz[:, 0] >= 16] // 0.5, axis=0))
    assert count_labelled_points(data.val_dataloader()) == expected


@pytest.mark.parametrize(
    ("names", "arguments", "expected"),
    [
        (["00_1", "00_2", "01_1", "01_2"], {}, ["01_1", "01_2"]),
        (["x/1", "x/2", "y/3", "y/4"], {}, ["3", "4"]),
        (["8", "9", "10"], {}, ["10"]),
        (["train/a", "val/b", "train/c"], {}, ["b"]),
        (["train/north_1", "train/south_1", "test/north_2"], {"val_files": "north_*"}, ["north_1"]),
    ],
)
def test_sweeps_are_held_out_by_sequence(tmp_path, names, arguments, expected):
    data = build_data(write_tiles(tmp_path, names, origin=SENSOR), **arguments)
    assert list_split_files(data.val_dataloader()) == expected
    assert set(expected).isdisjoint(list_split_files(data.train_dataloader()))


def test_invalid_splits_are_errors(tmp_path):
    write_tiles(tmp_path, ["a", "b"])
    with pytest.raises(ValueError, match=r"'c\*' for validation files matches none of"):
        build_data(tmp_path, val_files="c*")
    with pytest.raises(ValueError, match=r"no test scans.*test_files"):
        build_data(tmp_path).test_dataloader()
    write_las(tmp_path / "test/copy.laz", *generate_tile(0))
    with pytest.raises(ValueError, match=r"copy\.laz is held out.*a\.las has the same points"):
        build_data(tmp_path).prepare_data()


def test_a_trained_module_rejects_its_training_points_and_another_grid(tmp_path):
    module, trainer = fit_module(build_data(write_tiles(tmp_path)))
    with pytest.raises(ValueError, match="that this checkpoint trained on"):
        trainer.test(module, build_data(tmp_path, test_files="train/a.las"))
    with pytest.raises(ValueError, match="that this checkpoint trained on"):
        trainer.validate(module, build_data(tmp_path, val_fraction=0.5))
    with pytest.raises(ValueError, match="trained with grid_size"):
        trainer.test(module, build_data(tmp_path, grid_size=1.0))


def test_noise_codes_among_consecutive_classes_need_a_decision(tmp_path):
    xyz, _ = generate_tile()
    write_las(tmp_path / "a.las", xyz, 6 + np.arange(len(xyz)) % 3)
    with pytest.warns(match="excluded 1000 point"), pytest.raises(ValueError, match="own classes"):
        build_data(tmp_path).prepare_data()
    assert build_data(tmp_path, noise_classes=[]).num_parts == 3


def test_the_semantic_kitti_layout_needs_no_arguments(tmp_path):
    for seed, name in enumerate(["00", "08", "11"]):
        xyz, codes = generate_tile(seed)
        sequence = tmp_path / "sequences" / name
        (sequence / "velodyne").mkdir(parents=True)
        np.c_[xyz, codes / 10].astype("<f4").tofile(sequence / "velodyne" / f"{name}0000.bin")
        if name != "11":
            (sequence / "labels").mkdir()
            labels = np.where(codes == 2, 40, 252 + (7 << 16))
            labels.astype("<u4").tofile(sequence / "labels" / f"{name}0000.label")
    data = build_data(tmp_path)
    names = data.data_metadata.part_names
    assert len(names) == 19
    assert list_split_files(data.val_dataloader()) == ["080000"]
    _, parts = next(iter(data.train_dataloader()))
    assert {names[part] for part in parts.unique()} == {"road", "car"}


def test_the_cache_is_mapped_and_prepares_only_changed_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PCAUG_CACHE_DIR", str(tmp_path / "cache"))
    root, prepared_names, prepare_file = write_tiles(tmp_path / "tiles"), [], cache._prepare_file

    def record_file(file, *arguments):
        prepared_names.append(file.stem)
        return prepare_file(file, *arguments)

    monkeypatch.setattr(cache, "_prepare_file", record_file)
    expected, _ = next(iter(build_data(root).test_dataloader()))
    (root / "train/broken.las").write_bytes(b"LASF")
    write_las(root / "train/b.las", *generate_tile(9))
    with pytest.raises(UnusableFilesError, match=r"broken\.las"):
        build_data(root).prepare_data()
    (root / "train/broken.las").unlink()
    monkeypatch.setattr(entries, "_MAX_READ_BYTES", 0)
    loader = build_data(root).test_dataloader()
    assert prepared_names == ["c", "a", "b", "b", "broken"]
    assert len(entries.find_entries("")) == 1
    assert not loader.regions[0].scan.points.flags.owndata
    assert torch.equal(next(iter(loader))[0][..., :3], expected[..., :3])


def test_crops_follow_the_seed_and_not_the_workers(tmp_path):
    def draw_points(seed, **arguments):
        torch.manual_seed(seed)
        return torch.cat([x for x, _ in build_data(tmp_path, **arguments).train_dataloader()])

    write_tiles(tmp_path)
    assert torch.equal(draw_points(0), draw_points(0, num_workers=2))
    assert not torch.equal(draw_points(0), draw_points(1))


@pytest.mark.parametrize("mixer", [Mix3D(p=1.0), PolarMix([6]), LaserMix((-10, 10))], ids=repr)
def test_mixers_combine_scans_and_keep_labels_with_their_points(tmp_path, mixer, device):
    data = build_data(write_tiles(tmp_path, origin=SENSOR), mixer=mixer, val_fraction=0)
    scenes = next(iter(data.train_dataloader())).to(device)
    points, parts = data.on_after_batch_transfer(scenes, 0)
    assert points.shape == (4, 256, 8)
    assert points[parts == 1][:, -1].min() > points[parts == 0][:, -1].max()
    assert scenes.per_point["segment"].unique().tolist() == [2, 6]
    data.mixer = None
    assert not torch.equal(points, data.on_after_batch_transfer(scenes, 0)[0])


def test_sweep_mixers_get_the_sensor_at_the_origin(tmp_path):
    xyz = generate_tile()[0] + (3, -2, 1)
    write_las(tmp_path / "sweeps/a.las", xyz, generate_tile()[1], origin=SENSOR)
    data = build_data(tmp_path / "sweeps", mixer=LaserMix(), val_fraction=0)
    points = next(iter(data.train_dataloader())).xyz[:, [2, 0, 1]]
    np.testing.assert_allclose(points.amin(0), xyz.min(0), atol=0.1)
    with pytest.raises(ValueError, match="sensor at the origin"):
        build_data(write_tiles(tmp_path / "tiles"), mixer=LaserMix()).train_dataloader()


def test_resuming_is_exact_and_the_checkpoint_rebuilds_the_datamodule(tmp_path):
    data, path = build_data(write_tiles(tmp_path), mixer=Mix3D(p=0.5)), tmp_path / "epoch=0.ckpt"
    callback = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    module, _ = fit_module(data, max_epochs=2, callbacks=[callback], enable_checkpointing=True)
    restored = SceneDataModule.load_from_checkpoint(path, weights_only=True)
    resumed = type(module).load_from_checkpoint(path, classifier=HeightNet())
    build_trainer(max_epochs=2).fit(resumed, restored, ckpt_path=path, weights_only=True)
    assert restored.mixer.p == 0.5
    torch.testing.assert_close(resumed.state_dict(), module.state_dict(), rtol=0, atol=0)
