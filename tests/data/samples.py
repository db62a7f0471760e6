"""Small files for the data tests to read."""

import zlib

import h5py
import numpy as np
import pytest
import torch
import trimesh

from lightning_pcaug.data import UnusableFilesError, load_clouds
from lightning_pcaug.data.preprocessing import prepare_cloud

POINTS = np.random.default_rng(0).uniform(-3, 3, (40, 3)).round(4)
NORMALS = (POINTS / np.linalg.norm(POINTS, axis=1, keepdims=True)).round(4)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def format_rows(table=POINTS, separator=",", start="", end=""):
    return "".join(start + separator.join(map(str, row)) + end + "\n" for row in table.tolist())


def create_box(compute_extents=(1, 2, 4)):
    return trimesh.creation.box(compute_extents)


def export_mesh(mesh, file_type, **options):
    content = mesh.export(file_type=file_type, **options)
    return content.encode() if isinstance(content, str) else content


def load_cloud(path, **settings):
    return load_clouds([path], {"num_points": 32, **settings})[1][0]


def compute_input(settings, geometry, suffix=""):
    return settings.scale(prepare_cloud(settings, geometry, suffix).cloud)


def concatenate_batches(loader):
    points, labels = zip(*loader, strict=True)
    return torch.cat(points), torch.cat(labels)


def compute_extents(cloud):
    return cloud[..., :3].amax(-2) - cloud[..., :3].amin(-2)


def write_boxes(directory, count, start=0):
    """OFF boxes of different proportions, all longest along z, and unlike any other directory's."""
    depth = 1 + zlib.crc32("/".join(directory.parts[-3:]).encode()) / 2**33
    for number in range(start, start + count):
        write_file(
            directory / f"{number}.off",
            export_mesh(create_box((depth, 2 - 1 / (number + 1), 4)), "off"),
        )


def compute_spacing_variation(points):
    """The spread of nearest-neighbour distances over their mean: 0.52 at random, 0 on a grid."""
    points = torch.as_tensor(points)[:, :3].double()
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).amin(1)
    return float(nearest.std() / nearest.mean())


def get_failure_cause(path, **settings):
    """Why a file is refused."""
    with pytest.raises(UnusableFilesError) as caught:
        load_cloud(path, **settings)
    [(named, cause)] = caught.value.problems
    assert named == path
    return cause


def write_hdf5(directory, clouds, class_names=("bed", "chair")):
    """The HDF5 layout, with ``clouds [S, N, 3 or 6]`` in both splits and labels in rotation."""
    write_file(directory / "shape_names.txt", "\n".join(class_names) + "\n")
    for split in ("train", "test"):
        write_file(directory / f"{split}_files.txt", f"data/elsewhere/ply_data_{split}0.h5\n")
        with h5py.File(directory / f"ply_data_{split}0.h5", "w") as file:
            file["data"] = clouds[..., :3].astype(np.float32)
            file["label"] = (np.arange(len(clouds)) % len(class_names)).astype(np.uint8)[:, None]
            if clouds.shape[-1] == 6:
                file["normal"] = clouds[..., 3:].astype(np.float32)
    return directory
