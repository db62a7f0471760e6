"""Times neighbour searches and sampling beside their peers: python -m benchmarks.neighbours

The peers are plain torch and, where they are installed, flashlib and torch-fps. Agreement is the
fraction of a peer's indices that ours hold too; the run stops if it is low for plain torch.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import lightning_pcaug as pcaug
from benchmarks.common import (
    load_shapes,
    print_machine,
    print_table,
    sample_clouds,
    time_interleaved,
)
from lightning_pcaug.models import EdgeConv
from tests.models import textbook

Calls = dict[str, Callable[[], Tensor]]
NEIGHBOURS, RADIUS, BALL = 20, 0.2, 32
MIN_AGREEMENT = 0.99


def build_knn_calls(points: Tensor) -> Calls:
    calls: Calls = {
        "ours": partial(pcaug.knn, points, NEIGHBOURS),
        "torch": partial(textbook.knn, points.mT, NEIGHBOURS),
    }
    if points.is_cuda:
        with contextlib.suppress(ImportError):
            from flashlib import flash_knn

            calls["flashlib"] = partial(
                flash_knn, points, points, NEIGHBOURS, return_distances=False
            )
    return calls


def build_ball_query_calls(points: Tensor, count: int) -> Calls:
    arguments = points, points[:, :count].contiguous(), RADIUS, BALL
    return {
        "ours": partial(pcaug.ball_query, *arguments),
        "torch": partial(textbook.ball_query, *arguments),
    }


def build_farthest_calls(points: Tensor, count: int) -> Calls:
    calls: Calls = {
        "ours": partial(pcaug.farthest_point_sample, points, count),
        "torch": partial(textbook.farthest_point_sample, points, count),
    }
    with contextlib.suppress(ImportError):
        from torch_fps import farthest_point_sampling

        valid = torch.ones_like(points[..., 0], dtype=torch.bool)
        fastest_options = {"random_start": False, "validate": False, "assume_finite": True}
        calls["torch-fps"] = partial(
            farthest_point_sampling, points, valid, count, **fastest_options
        )
    return calls


@torch.no_grad()
def generate_tasks(points: Tensor) -> Iterator[tuple[str, Calls]]:
    """The searches of DGCNN, in the features of untrained layers, and those of PointNet++."""
    torch.manual_seed(0)
    features = points
    yield "kNN, 3 channels", build_knn_calls(points)
    for width in (64, 128):
        features = EdgeConv(features.shape[2], width).to(points.device)(features)
        yield f"kNN, {width} channels", build_knn_calls(features)
    half = points.shape[1] // 2
    yield f"ball query, {half} centres", build_ball_query_calls(points, half)
    yield f"farthest {half} points", build_farthest_calls(points, half)


def compute_agreement(ours: Tensor, peer_indices: Tensor) -> float:
    return (peer_indices[..., None] == ours[..., None, :]).any(-1).float().mean().item()


def compare_with_peers(points: Tensor, repeats: int) -> Iterator[list[object]]:
    for task, calls in generate_tasks(points):
        times = time_interleaved(calls, repeats, warm_up=2)
        ours = calls.pop("ours")()
        for peer, call in calls.items():
            agreement = compute_agreement(ours, call())
            if peer == "torch" and agreement < MIN_AGREEMENT:
                raise SystemExit(f"{task}: only {agreement:.1%} of {peer}'s indices are ours")
            ratio = f"{times[peer] / times['ours']:.1f}x"
            yield [task, peer, times["ours"], times[peer], ratio, f"{agreement:.3%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="ModelNet40's directory; synthetic shapes without it")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sizes", nargs="+", default=["24x1024"], help="clouds x points")
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    shapes = load_shapes(options.root)
    print_machine()
    for size in options.sizes:
        points = sample_clouds(shapes, *map(int, size.split("x"))).to(options.device)
        header = ["task", "peer", "ours, ms", "peer, ms", "speed-up", "agreement"]
        print_table(f"Batches of {size}", header, compare_with_peers(points, options.repeats))


if __name__ == "__main__":
    main()
