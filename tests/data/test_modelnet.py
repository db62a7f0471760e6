import numpy as np
import pytest
import torch
import trimesh

from lightning_pcaug.data import ModelNet40DataModule, UnusableFilesError, load_clouds
from lightning_pcaug.data.datasets.distributions import MODELNET10_CLASSES
from lightning_pcaug.data.preprocessing import normalise
from lightning_pcaug.ops import farthest_point_sample
from tests.data.samples import concatenate_batches, export_mesh, format_rows, write_file, write_hdf5

# No symmetry, so that a wrong axis or sign shows.
WEDGE = trimesh.Trimesh(
    [[0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 4]], [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]]
)
_points, _faces = trimesh.sample.sample_surface(WEDGE, 600, seed=0)
# The point distributions are the meshes with y and z swapped.
Y_UP = np.hstack([_points, WEDGE.face_normals[_faces]])[:, [0, 2, 1, 3, 5, 4]].round(5)


# As in the resampled text, each point is the farthest from those before it.
Y_UP = Y_UP[farthest_point_sample(torch.tensor(Y_UP)[None], len(Y_UP))[0]]


def write_hdf5_distribution(directory):
    return write_hdf5(directory, np.stack([Y_UP] * 4))


def write_mesh_distribution(directory, class_names=MODELNET10_CLASSES):
    for name in class_names:
        for split in ("train", "test"):
            write_file(directory / name / split / f"{name}_0001.off", export_mesh(WEDGE, "off"))
    return directory


def write_text_distribution(directory):
    lists = {"modelnet40": ["airplane", "night_stand"], "modelnet10": MODELNET10_CLASSES}
    for prefix, names in lists.items():
        write_file(directory / f"{prefix}_shape_names.txt", "\r\n".join(names))
        for split, number in [("train", "0001"), ("test", "0002")]:
            write_file(
                directory / f"{prefix}_{split}.txt", "".join(f"{n}_{number}\n" for n in names)
            )
            for name in names:
                write_file(directory / name / f"{name}_{number}.txt", format_rows(Y_UP))
    return directory


@pytest.mark.parametrize("from_parent", [False, True])
@pytest.mark.parametrize(
    "distribution", [write_hdf5_distribution, write_mesh_distribution, write_text_distribution]
)
def test_all_distributions_agree(tmp_path, distribution, from_parent):
    directory = distribution(tmp_path / "copy")
    data = ModelNet40DataModule(
        tmp_path if from_parent else directory, num_points=600, normals=True
    )
    data.prepare_data()
    data.setup("test")
    clouds, labels = concatenate_batches(data.test_dataloader())
    assert (clouds.dtype, labels.dtype) == (torch.float32, torch.int64)
    assert labels.unique().tolist() == list(range(data.num_classes))
    expected = torch.tensor(Y_UP, dtype=torch.float32)
    expected[:, :3] -= expected[:, :3].mean(0)
    expected[:, :3] /= expected[:, :3].norm(dim=1).max()
    assert torch.cdist(clouds[0], expected).amin(1).mean() < 0.06
    torch.testing.assert_close(clouds[0, :, :3].norm(dim=1).max(), torch.tensor(1.0))


def test_a_model_of_any_distribution_takes_meshes_and_text_without_arguments(tmp_path):
    preprocessing = ModelNet40DataModule(
        write_hdf5_distribution(tmp_path / "h5"), num_points=16
    ).preprocessing
    for directory, file in [
        (write_mesh_distribution(tmp_path / "off"), "bathtub/test/bathtub_0001.off"),
        (write_text_distribution(tmp_path / "txt"), "airplane/airplane_0002.txt"),
    ]:
        clouds, _ = concatenate_batches(
            ModelNet40DataModule(directory, num_points=16).test_dataloader()
        )
        assert torch.equal(load_clouds([directory / file], preprocessing)[1][0], clouds[0])


def test_official_hdf5_gives_its_first_points_and_is_not_written_to(tmp_path):
    clouds = np.random.default_rng(0).normal(size=(2, 2048, 3))
    write_hdf5(tmp_path, clouds, MODELNET10_CLASSES)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    points = ModelNet40DataModule(tmp_path, num_points=8).load_shapes().points
    np.testing.assert_allclose(points[:2], normalise(clouds[:, :8]), atol=1e-5)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_resampled_text_gives_its_first_rows_unless_they_are_one_corner(tmp_path):
    grid = np.mgrid[1:9, 1:9, 1:2].reshape(3, -1).T.astype(float)
    is_coarse = (grid[:, :2] % 2 == 1).all(axis=1)
    even_first = np.vstack([grid[is_coarse], grid[~is_coarse]])
    write_file(
        write_text_distribution(tmp_path) / "airplane/airplane_0001.txt", format_rows(even_first)
    )
    write_file(tmp_path / "night_stand/night_stand_0001.txt", format_rows(grid))
    even, scan = ModelNet40DataModule(tmp_path, num_points=16).load_shapes().points[:2]
    np.testing.assert_allclose(even, normalise(even_first[:16]), atol=1e-6)
    assert np.ptp(scan[:, 0]) == pytest.approx(np.ptp(scan[:, 1]))


def test_published_splits_keep_their_overlaps(tmp_path):
    data = ModelNet40DataModule(write_hdf5_distribution(tmp_path), num_points=8, val_fraction=0)
    assert len(data.train_dataloader().dataset) == len(data.test_dataloader().dataset) == 4
    data.check_split(data.split_record())


def test_modelnet10_is_chosen_on_request(tmp_path):
    write_text_distribution(tmp_path)
    assert ModelNet40DataModule(tmp_path).class_names == ["airplane", "night_stand"]
    data = ModelNet40DataModule(tmp_path, modelnet10=True, num_points=8)
    assert data.class_names == list(MODELNET10_CLASSES)
    assert concatenate_batches(data.test_dataloader())[1].tolist() == list(range(10))


def test_classes_are_known_without_a_download(cache):
    data = ModelNet40DataModule()
    assert (data.num_classes, data.class_names[0], data.class_names[-1]) == (40, "airplane", "xbox")
    assert not list(cache.iterdir())


def test_a_wrong_or_ambiguous_root_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a directory"):
        ModelNet40DataModule(tmp_path / "absent").setup()
    with pytest.raises(FileNotFoundError, match="no ModelNet in"):
        ModelNet40DataModule(tmp_path).setup()
    write_hdf5_distribution(tmp_path / "a")
    write_hdf5_distribution(tmp_path / "b")
    with pytest.raises(ValueError, match="set root to one of: a, b"):
        ModelNet40DataModule(tmp_path).setup()


def test_partial_copies_get_a_warning(tmp_path):
    (write_text_distribution(tmp_path / "txt") / "airplane/airplane_0002.txt").unlink()
    with pytest.warns(UserWarning, match=r"1 listed shape\(s\) are absent \(airplane_0002\)"):
        ModelNet40DataModule(tmp_path / "txt").setup()
    with pytest.warns(UserWarning, match="not a whole ModelNet: it has 2 classes"):
        ModelNet40DataModule(write_mesh_distribution(tmp_path / "off", ["bed", "cup"])).setup()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_points": 601}, "600 points per shape"),
        ({"num_points": 8, "normals": True}, "normals"),
    ],
)
def test_hdf5_refuses_what_it_does_not_hold(tmp_path, settings, message):
    write_hdf5(tmp_path, Y_UP[None, :, :3])
    with pytest.raises(ValueError, match=message):
        ModelNet40DataModule(tmp_path, **settings).setup()


def test_damaged_and_absent_hdf5_files_are_named(tmp_path):
    damaged = sorted(write_hdf5_distribution(tmp_path).glob("*.h5"), reverse=True)
    for file in damaged:
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UnusableFilesError, match="truncated") as caught:
        ModelNet40DataModule(tmp_path, num_points=8).setup()
    assert [path for path, _ in caught.value.problems] == damaged
    damaged[0].unlink()
    with pytest.raises(FileNotFoundError, match=r"absent: ply_data_train0\.h5"):
        ModelNet40DataModule(tmp_path, num_points=8).setup()
