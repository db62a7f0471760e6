"""Time the data layer and print a Markdown table.

    python -m benchmarks.data --meshes ModelNet10 ModelNet40 --modelnet modelnet40_ply_hdf5_2048

The cache and the copies made for the scaling rows go to a temporary directory (about 2 GB).
The peer needs `pip install fpsample`.
"""

import argparse
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import fpsample
import trimesh

from benchmarks.common import measure_seconds, print_machine, time_interleaved
from benchmarks.formats import write_sample
from lightning_pcaug.data import (
    FolderDataModule,
    ModelNet40DataModule,
    PointCloudDataModule,
    load_clouds,
)
from lightning_pcaug.data.cache.entries import get_cache_directory
from lightning_pcaug.data.loading.listing import find_shape_files
from lightning_pcaug.data.preprocessing import Sampling
from lightning_pcaug.data.preprocessing.sampling import OVERSAMPLING

MODELNET40_SIZE = 12_311
NUM_POINTS = 1024


def print_row(measure: str, result: str) -> None:
    print(f"| {measure} | {result} |", flush=True)


def time_cold_start(datamodule: PointCloudDataModule) -> float:
    shutil.rmtree(get_cache_directory(), ignore_errors=True)
    return measure_seconds(datamodule.prepare_data)


def time_epoch(datamodule: PointCloudDataModule) -> float:
    return measure_seconds(lambda: sum(1 for _ in datamodule.train_dataloader()))


def compare_with_peer(
    measure: str, ours: Callable[[], object], peer: Callable[[], object], repeats: int
) -> None:
    times = time_interleaved({"ours": ours, "peer": peer}, repeats)
    ratio = times["peer"] / times["ours"]
    print_row(measure, f"{times['ours']:,.0f} ms; peer {times['peer']:,.0f} ms; {ratio:.1f}x")


def compare_meshes(directory: Path, sampling: Sampling, repeats: int) -> None:
    files, is_farthest = find_shape_files(directory), sampling == "farthest"

    def run_peer() -> None:
        for file in files:
            mesh = trimesh.load(file, force="mesh")
            count = NUM_POINTS * OVERSAMPLING if is_farthest else NUM_POINTS
            points, _ = trimesh.sample.sample_surface(mesh, count, seed=0)
            if is_farthest:
                fpsample.bucket_fps_kdline_sampling(points, NUM_POINTS, h=5)

    compare_with_peer(
        f"Prepare and cache {len(files):,} meshes ({directory.name}), {sampling}",
        lambda: time_cold_start(FolderDataModule(directory, sampling=sampling)),
        run_peer,
        repeats,
    )


def compare_scan(temporary_directory: Path, repeats: int) -> None:
    path, _ = write_sample(temporary_directory, "binary.ply", 5_000_000)
    compare_with_peer(
        "Five million points in a binary PLY file, farthest",
        lambda: load_clouds(path, {"num_points": NUM_POINTS}),
        lambda: fpsample.bucket_fps_kdline_sampling(trimesh.load(path).vertices, NUM_POINTS, h=9),
        repeats,
    )


def open_modelnet(root: Path, repeats: int) -> None:
    datamodule = ModelNet40DataModule(root)
    print_row(f"Open {root.name}, first time", f"{time_cold_start(datamodule):.2f} s")
    warm = [measure_seconds(lambda: ModelNet40DataModule(root).setup()) for _ in range(repeats)]
    print_row(f"Open {root.name}, cached", f"{statistics.median(warm):.2f} s")
    steps = len(datamodule.train_dataloader())
    print_row("Load one batch of 32", f"{time_epoch(datamodule) / steps * 1e3:.2f} ms")


def make_links(root: Path, meshes: list[Path], count: int) -> None:
    for label in range(40):
        directory = root / f"class_{label}" / "train"
        directory.mkdir(parents=True)
        for number in range(label, count, 40):
            mesh = meshes[number % len(meshes)]
            (directory / f"{number}{mesh.suffix}").symlink_to(mesh.resolve())


def measure_scaling(temporary_directory: Path, meshes: list[Path], count: int) -> None:
    root = temporary_directory / f"links_{count}"
    make_links(root, meshes, count)
    cold = time_cold_start(FolderDataModule(root, val_fraction=0))
    datamodule = FolderDataModule(root, val_fraction=0)
    warm = measure_seconds(datamodule.setup)
    print_row(
        f"{count:,} meshes: prepare, open cached, one epoch",
        f"{cold:.1f} s, {warm:.2f} s, {time_epoch(datamodule):.2f} s",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--meshes", type=Path, nargs="+", required=True, help="class directories")
    parser.add_argument("--modelnet", type=Path, required=True, help="any whole ModelNet40")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--scales", type=float, nargs="*", default=[1, 10], help="multiples of ModelNet40's size"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["PCAUG_CACHE_DIR"] = str(Path(temporary_directory, "cache"))
        print_machine()
        print("| Measure | Result |\n|---|---|")
        for directory in args.meshes:
            compare_meshes(directory, "farthest", args.repeats)
            compare_meshes(directory, "random", args.repeats)
        compare_scan(Path(temporary_directory), args.repeats)
        open_modelnet(args.modelnet, args.repeats)
        for multiple in args.scales:
            measure_scaling(
                Path(temporary_directory),
                find_shape_files(args.meshes[0]),
                round(multiple * MODELNET40_SIZE),
            )


if __name__ == "__main__":
    main()
