"""Times `knn` beside SciPy's k-d tree, and `chamfer_distance` beside the `cdist` form.

    python -m benchmarks.tree_search [--scans DIRECTORY ...]

Both sides use one CPU thread, and each search includes building its tree. SciPy's time is that of
the faster of its two splitting rules.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

import laspy
import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from benchmarks.common import (
    load_shapes,
    print_machine,
    print_table,
    sample_clouds,
    time_interleaved,
)
from benchmarks.scenes_data import generate_sweep
from lightning_pcaug import chamfer_distance, knn

# (batch size, points per cloud)
SEARCH_SIZES = [(16, 1024), (8, 4096), (1, 10_000), (1, 100_000), (1, 1_000_000)]
CHAMFER_SIZES = [(1, 256), (32, 128), (32, 256), (1, 1024), (16, 1024), (4, 2048), (1, 8192)]


def load_scene(directory: Path | None, point_count: int) -> Tensor:
    """Return at least `point_count` points: scans placed side by side, or synthetic sweeps."""
    paths = sorted(directory.rglob("*.la[sz]")) if directory else [None]
    if not paths:
        raise SystemExit(f"{directory} holds no LAS or LAZ file")
    scans, start = [], 0.0
    for seed, path in enumerate(cycle(paths)):
        xyz = laspy.read(path).xyz if path else generate_sweep(seed)["coord"]
        scans.append(xyz - xyz.min(0) + [start, 0, 0])
        start = scans[-1][:, 0].max()
        if sum(map(len, scans)) >= point_count:
            break
    return torch.from_numpy(np.concatenate(scans)).float()


def crop_scene(scene: Tensor, batch_size: int, point_count: int) -> Tensor:
    """Return the points nearest to random centres, in their original order."""
    centres = scene[torch.randint(len(scene), (batch_size,))]
    nearest = [(scene - x).square().sum(1).topk(point_count, largest=False) for x in centres]
    return torch.stack([scene[result.indices.sort().values] for result in nearest])


def search_with_scipy(points: Tensor, k: int, queries: Tensor, is_balanced: bool) -> None:
    for cloud, rows in zip(points.numpy(), queries.numpy(), strict=True):
        cKDTree(cloud, balanced_tree=is_balanced, compact_nodes=is_balanced).query(rows, k)


def compare_searches(scene: Tensor) -> Iterator[list[object]]:
    for batch_size, point_count in SEARCH_SIZES:
        points = crop_scene(scene, batch_size, point_count)
        for k, queries in (16, points), (1, points + 0.05 * torch.randn_like(points)):
            calls = {
                "knn": partial(knn, points, k, queries),
                "median": partial(search_with_scipy, points, k, queries, True),
                "midpoint": partial(search_with_scipy, points, k, queries, False),
            }
            times = time_interleaved(calls, 3 if point_count <= 100_000 else 1, warm_up=0)
            time, peer_time = times["knn"], min(times["median"], times["midpoint"])
            task = "k = 16, own points" if k == 16 else "k = 1, separate queries"
            yield [
                f"{batch_size} x {point_count:,}",
                task,
                time,
                peer_time,
                f"{peer_time / time:.1f}x",
            ]


def compute_chamfer_with_cdist(a: Tensor, b: Tensor) -> Tensor:
    distances = torch.cdist(a, b)
    return distances.min(2).values.mean(1) + distances.min(1).values.mean(1)


def compute_gradients(function: Callable[..., Tensor], a: Tensor, b: Tensor) -> None:
    torch.autograd.grad(function(a, b).sum(), (a, b))


def compare_chamfer(shapes: Tensor) -> Iterator[list[object]]:
    for size in CHAMFER_SIZES:
        a, b = (sample_clouds(shapes, *size, seed).requires_grad_() for seed in (0, 1))
        calls = {
            "chamfer": partial(compute_gradients, chamfer_distance, a, b),
            "cdist": partial(compute_gradients, compute_chamfer_with_cdist, a, b),
        }
        time, peer_time = time_interleaved(calls, 3).values()
        yield [f"{size[0]} x {size[1]:,}", time, peer_time, f"{peer_time / time:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scans", type=Path, nargs="+", default=[None], help="directories of LAS or LAZ files"
    )
    parser.add_argument("--root", help="ModelNet40's directory; synthetic shapes without it")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_machine()
    for directory in options.scans:
        scene = load_scene(directory, SEARCH_SIZES[-1][1])
        title = f"knn on {directory.name if directory else 'synthetic sweeps'}"
        header = ["clouds x points", "search", "knn, ms", "cKDTree, ms", "speed-up"]
        print_table(title, header, compare_searches(scene))
    header = ["clouds x points", "chamfer_distance, ms", "cdist, ms", "speed-up"]
    rows = compare_chamfer(load_shapes(options.root, 64))
    print_table("chamfer_distance, forward and backward", header, rows)


if __name__ == "__main__":
    main()
