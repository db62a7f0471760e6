"""What the benchmarks share: real clouds, fair timing and Markdown tables."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from lightning_pcaug.data import ModelNet40DataModule, SyntheticShapesDataModule
from lightning_pcaug.ops import build_report

STORED_POINTS = 1024


def load_shapes(root: str | None, count: int = 1024) -> Tensor:
    """`[count, 1024, 3]` training shapes of ModelNet40 at `root`, or synthetic ones without it."""
    options = {"batch_size": count, "num_points": STORED_POINTS, "val_fraction": 0.0}
    if root:
        data = ModelNet40DataModule(root, **options)
    else:
        data = SyntheticShapesDataModule(train_per_class=count // 4, **options)
    data.prepare_data()
    data.setup("fit")
    print(f"Shapes: {'ModelNet40' if root else 'synthetic'}")
    return next(iter(data.train_dataloader()))[0]


def sample_clouds(shapes: Tensor, batch: int, points: int, seed: int = 0) -> Tensor:
    """Return random shapes, scaled and shifted as in training.

    Beyond STORED_POINTS, each added point lies between a stored point and two of its neighbours.
    """
    rng = torch.Generator().manual_seed(seed)
    chosen = shapes[torch.randperm(len(shapes), generator=rng)[:batch]]
    if points > STORED_POINTS:
        chosen = torch.stack([_densify(shape, points, rng) for shape in chosen])
    scale = torch.empty(batch, 1, 3).uniform_(2 / 3, 3 / 2, generator=rng)
    shift = torch.empty(batch, 1, 3).uniform_(-0.2, 0.2, generator=rng)
    return chosen[:, :points] * scale + shift


def _densify(shape: Tensor, points: int, rng: torch.Generator) -> Tensor:
    nearest = torch.cdist(shape, shape).topk(7, largest=False).indices
    corner_indices = torch.randint(1, 7, (points, 3), generator=rng) * torch.tensor([0, 1, 1])
    corners = shape[nearest[torch.arange(points) % len(shape)].gather(1, corner_indices)]
    weights = torch.empty(points, 3, 1).exponential_(generator=rng)
    return (corners * weights).sum(1) / weights.sum(1)


def measure_seconds(call: Callable[[], object]) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], repeats: int, warm_up: int = 1
) -> dict[str, float]:
    """Return each call's median milliseconds. Calls are interleaved, so drift affects all alike."""
    rounds = [[measure_seconds(call) for call in calls.values()] for _ in range(warm_up + repeats)]
    columns = zip(*rounds[warm_up:], strict=True)
    return {name: 1e3 * statistics.median(t) for name, t in zip(calls, columns, strict=True)}


def read_peak_megabytes(device: str = "cpu") -> float:
    """Return the peak memory of this process so far. On the CPU it needs Linux."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(format_cell, row))} |", flush=True)


def format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def print_machine() -> None:
    cpuinfo = Path("/proc/cpuinfo")
    model_name = (
        re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    )
    print(f"Processor: {model_name[1] if model_name else platform.processor()}")
    for name, value in build_report().items():
        print(f"{name}: {value}")
