"""Time and peak memory to turn one large file of each format into a cloud of 1024 points.

    python -m benchmarks.formats

Each file is read in a fresh process, from the page cache. It needs Linux and the dev extra.
"""

import argparse
import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from benchmarks.common import measure_seconds, print_machine, print_table, read_peak_megabytes
from lightning_pcaug.data import FolderDataModule, load_clouds
from tests.data.writers import MESH_WRITERS, POINT_WRITERS

HDF5, HDF5_POINTS = "set.h5", 2048
FORMATS = (*POINT_WRITERS, HDF5, *MESH_WRITERS)


def make_terrain(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return about `count` float32 points of a terrain in scan order, and their triangles."""
    side = round(count**0.5)
    x, y = np.mgrid[0 : 10 : side * 1j, 0 : 10 : side * 1j]
    points = np.stack([x, y, 2 + np.sin(x) * np.cos(y)], axis=2).reshape(-1, 3)
    points += np.random.default_rng(0).normal(0, 1e-3, points.shape)
    corner = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    faces = corner + np.array([0, 1, side, 1, side + 1, side])
    return points.astype(np.float32), faces.reshape(-1, 3)


def write_sample(directory: Path, name: str, count: int) -> tuple[Path, int]:
    """Write the file if it is missing; return it and its data size, 12 bytes per row."""
    path = directory / f"{count}-{name}"
    # A mesh has two triangles a vertex.
    points, faces = make_terrain(count // 3 if name in MESH_WRITERS else count)
    if not path.exists():
        if name in MESH_WRITERS:
            MESH_WRITERS[name](path, points, faces)
        elif name in POINT_WRITERS:
            points[1::100] = 0  # Rows with no return, which cost a copy of the others.
            POINT_WRITERS[name](path, points)
        else:
            clouds = points[: len(points) // HDF5_POINTS * HDF5_POINTS].reshape(-1, HDF5_POINTS, 3)
            with h5py.File(path, "w") as file:
                file["data"], file["label"] = clouds, np.arange(len(clouds)) % 2
    return path, 12 * (len(points) + (len(faces) if name in MESH_WRITERS else 0))


def load_file(path: Path) -> None:
    if path.suffix == ".h5":
        FolderDataModule(path).load_shapes()
    else:
        load_clouds(path, {"num_points": 1024}, columns=["x", "y", "z"])


def measure_load(path: Path, small: Path) -> tuple[float, float]:
    """Return the seconds and the peak added megabytes, after a warm-up on `small`."""
    warnings.filterwarnings("ignore", "dropped")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PCAUG_CACHE_DIR"] = cache
        load_file(small)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = read_peak_megabytes()
        return measure_seconds(lambda: load_file(path)), read_peak_megabytes() - before


def measure_format(
    pool: ProcessPoolExecutor, directory: Path, name: str, sizes: list[int]
) -> list[object]:
    small, _ = write_sample(directory, name, 5000)
    cells: list[object] = [name]
    for count in sizes:
        path, point_bytes = write_sample(directory, name, count)
        time, peak = pool.submit(measure_load, path, small).result()
        file = path.stat().st_size / 1e6
        cells += [file, time, peak, (peak - file) / (point_bytes / 1e6)]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--sizes", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the files (4 GB)")
    args = parser.parse_args()
    print_machine()
    os.environ["TQDM_DISABLE"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.common", "tests.data.writers"])
    measures = ["file MB", "s", "peak MB", "(peak - file) / points"]
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        print_table(
            "One file to one cloud",
            ["File", *(f"{count:,}: {measure}" for count in args.sizes for measure in measures)],
            (
                measure_format(pool, args.keep or Path(temporary_directory), name, args.sizes)
                for name in args.formats
            ),
        )


if __name__ == "__main__":
    main()
