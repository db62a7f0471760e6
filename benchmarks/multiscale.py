"""Compares the matcher's two CUDA kernels: python -m benchmarks.multiscale --root MODELNET40

With `--device cuda` it checks both against the CPU solver and times them. Otherwise it counts
their work under the CPU shim, where the exhaustive kernel takes about a minute for a large pair.
"""

import argparse
import os
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.common import (
    load_shapes,
    print_machine,
    print_table,
    sample_clouds,
    time_interleaved,
)
from lightning_pcaug.ops import Matching, match
from tests import shim
from tests.clouds import FAMILIES

KERNELS = {"exhaustive": False, "multiscale": True}
TOLERANCE = 0.01


def make_pairs(shapes: Tensor, pair_count: int, point_count: int) -> tuple[Tensor, Tensor]:
    a, b = sample_clouds(shapes, 2 * pair_count, point_count).chunk(2)
    return a, b


def make_completions(shapes: Tensor, pair_count: int, point_count: int) -> tuple[Tensor, Tensor]:
    """Return two samples of each shape, the first deformed and noisy like a network's output."""
    a, b = sample_clouds(shapes, pair_count, 2 * point_count).chunk(2, 1)
    noise = torch.randn(a.shape, generator=torch.Generator().manual_seed(0))
    return a + 0.03 * torch.sin(3 * a.roll(1, -1)) + 0.01 * noise, b.contiguous()


def generate_inputs(shapes: Tensor) -> Iterator[tuple[str, Tensor, Tensor, bool]]:
    """Yield `(name, a, b, squared)` for each batch to time."""
    for point_count in (1024, 2048, 4096, 16384):
        yield "different shapes", *make_pairs(shapes, 32, point_count), False
    for point_count in (4096, 16384):
        yield "different shapes, squared", *make_pairs(shapes, 8, point_count), True
        yield "completions", *make_completions(shapes, 4, point_count), False
    a, b = make_pairs(shapes, 2, 4096)
    for family, transform in FAMILIES.items():
        yield family, *transform(a, b), False


def match_with_kernel(multiscale: bool, a: Tensor, b: Tensor, squared: bool) -> Matching:
    os.environ["PCAUG_CUDA_MULTISCALE"] = str(int(multiscale))
    return match(a, b, TOLERANCE, squared)


def check_matching(result: Matching, a: Tensor, b: Tensor, squared: bool) -> bool:
    """Return whether `result` is a permutation that meets its bound.

    The CPU solver's cost stands in for the optimum, which cannot exceed it.
    """
    index, distance, gap = (tensor.cpu() for tensor in result)
    reference = match(a, b, TOLERANCE, squared).distance.mean(1)
    points = torch.cat([a, b], 1)
    max_cost = (points.amax(1) - points.amin(1)).norm(dim=1) ** (2 if squared else 1)
    return bool(
        (index.sort().values == torch.arange(a.shape[1])).all()
        and (gap <= TOLERANCE).all()
        and (distance.mean(1) <= (1 + gap) * reference + 1e-6 * max_cost).all()
    )


def time_kernels(shapes: Tensor) -> None:
    failures = []

    def measure_row(name: str, a: Tensor, b: Tensor, squared: bool) -> list[object]:
        calls = {
            kernel: partial(match_with_kernel, multiscale, a.cuda(), b.cuda(), squared)
            for kernel, multiscale in KERNELS.items()
        }
        for kernel, call in calls.items():
            result = call()
            is_repeatable = torch.equal(result.index, call().index)
            if not (is_repeatable and check_matching(result, a, b, squared)):
                failures.append(f"{kernel} on {name}, {a.shape[1]} points")
        exhaustive, multiscale = time_interleaved(calls, 1, warm_up=0).values()
        return [name, *a.shape[:2], exhaustive, multiscale, f"{exhaustive / multiscale:.1f}x"]

    header = ["input", "pairs", "points", "exhaustive, ms", "multiscale, ms", "gain"]
    rows = (measure_row(*inputs) for inputs in generate_inputs(shapes))
    print_table(f"The matcher's kernels, {torch.cuda.get_device_name()}", header, rows)
    if failures:
        raise SystemExit(f"Wrong or unrepeatable matchings: {'; '.join(failures)}")
    print("\nEvery matching is a repeatable permutation within its bound.")


def count_work(shapes: Tensor, pair_count: int, point_count: int) -> None:
    a, b = make_pairs(shapes, pair_count, point_count)
    counts = {}
    for kernel, multiscale in KERNELS.items():
        result, *totals = shim.match_counted(a, b, TOLERANCE, multiscale=multiscale)
        if not check_matching(result, a, b, squared=False):
            raise SystemExit(f"Wrong matching: {kernel} on {point_count} points")
        counts[kernel] = [total / pair_count for total in totals]
    names = ["rounds", "bids", "shortest-path steps", "distances and block bounds"]
    rows = (
        [name, exhaustive, multiscale, exhaustive / multiscale if multiscale else ""]
        for name, exhaustive, multiscale in zip(names, *counts.values(), strict=True)
    )
    title = f"Work under the CPU shim, mean of {pair_count} pairs of {point_count} points"
    print_table(title, ["count", *KERNELS, "exhaustive / multiscale"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="ModelNet40's directory; synthetic shapes without it")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--pairs", type=int, default=1, help="under the shim")
    parser.add_argument("--points", type=int, default=16384, help="under the shim")
    args = parser.parse_args()
    shapes = load_shapes(args.root)
    print_machine()
    if args.device == "cuda":
        time_kernels(shapes)
    else:
        count_work(shapes, args.pairs, args.points)


if __name__ == "__main__":
    main()
