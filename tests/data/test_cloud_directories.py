"""A directory for each cloud, in Pointcept's layout."""

import numpy as np
import pytest

from lightning_pcaug.data.readers import ColumnSelection, is_cloud_directory, read_geometry
from tests.data.samples import NORMALS, POINTS, write_file

COLOURS = np.random.default_rng(1).integers(0, 256, (40, 3), "u1")
SEGMENTS = np.arange(40, dtype="i2") % 3 - 1
STRENGTH = np.linspace(0, 1, 40)


@pytest.fixture
def room(tmp_path):
    directory = write_file(tmp_path / "room.v2/._coord.npy", "resource fork").parent
    arrays = {
        "coord": POINTS,
        "color": COLOURS,
        "normal": NORMALS,
        "segment": SEGMENTS[:, None],
        "strength": STRENGTH,
        "pose": np.eye(4),
    }
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)
    return directory


def test_directory_is_one_cloud_with_named_columns(room):
    assert is_cloud_directory(room)
    assert not is_cloud_directory(room.parent)
    assert not is_cloud_directory(room / "coord.npy")
    selection = ColumnSelection(True, ("red", "green", "blue", "strength"), label="segment")
    geometry = read_geometry(room, selection)
    np.testing.assert_array_equal(geometry.vertices, POINTS)
    np.testing.assert_array_equal(geometry.normals, NORMALS)
    np.testing.assert_array_equal(geometry.features, np.column_stack([COLOURS / 255, STRENGTH]))
    np.testing.assert_array_equal(geometry.parts[:, 0], SEGMENTS)


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("segment20", "has no column 'segment20', only x, y, z, pose, segment, strength"),
        ("pose", r"its pose have shape \(4, 4\), for 40 points"),
        ("segment", "its segment.npy is truncated"),
    ],
)
def test_bad_array_is_named(room, label, cause):
    write_file(room / "segment.npy", (room / "segment.npy").read_bytes()[:-2])
    assert len(read_geometry(room, ColumnSelection()).vertices) == 40
    with pytest.raises(ValueError, match=cause):
        read_geometry(room, ColumnSelection(label=label))
