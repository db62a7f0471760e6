"""Times `match` against its peers: python -m benchmarks.matching --root MODELNET40 [TABLE ...]

On a GPU, the peers are used when they can be imported: `torch_linear_assignment`, and
`emd_module`, the auction that PointCutMix ships.
"""

import argparse
import importlib
import importlib.util
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import (
    load_shapes,
    print_machine,
    print_table,
    read_peak_megabytes,
    sample_clouds,
    time_interleaved,
)
from lightning_pcaug.ops import build_report, emd, match, pairwise_emd
from lightning_pcaug.ops.matching import MAX_POINTS
from tests import shim
from tests.clouds import FAMILIES, compute_transport_cost

Pairs = Callable[[int, int], tuple[Tensor, Tensor]]
Rows = Iterator[list[object]]


def get_instruction_set() -> str:
    return build_report()["cpu"].split(", ")[1]


def describe_device(device: str) -> str:
    return get_instruction_set() if device == "cpu" else torch.cuda.get_device_name()


def solve_with_pot(a: Tensor, b: Tensor) -> float:
    return compute_transport_cost(torch.cdist(a.double(), b.double()))


def build_cpu_solvers() -> dict[str, Callable[[Tensor, Tensor], float]]:
    """Solvers of one pair, returning its mean cost. Making the cost matrix counts."""
    import ot
    from scipy.optimize import linear_sum_assignment

    def solve_with_scipy(a: Tensor, b: Tensor) -> float:
        costs = torch.cdist(a.double(), b.double()).numpy()
        return costs[linear_sum_assignment(costs)].mean()

    def solve_with_bsp(a: Tensor, b: Tensor) -> float:
        index = ot.bsp.compute_bspot_bijection(a.double().numpy(), b.double().numpy(), 16, 1)[1]
        return (a - b[index]).norm(dim=1).mean().item()

    def solve_with_match(a: Tensor, b: Tensor, tolerance: float) -> float:
        return match(a[None], b[None], tolerance).distance.mean().item()

    return {
        "POT `ot.emd`": solve_with_pot,
        "`match`": partial(solve_with_match, tolerance=0.01),
        "`match`, tolerance 1e-3": partial(solve_with_match, tolerance=1e-3),
        "`match`, tolerance 1e-4": partial(solve_with_match, tolerance=1e-4),
        "SciPy `linear_sum_assignment`": solve_with_scipy,
        "POT BSP-OT, 16 plans": solve_with_bsp,
    }


def build_gpu_solvers() -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Solvers of a batch, returning its `[B, N]` index."""
    solvers = {
        "`match`": lambda a, b: match(a, b).index,
        "`match`, tolerance 1e-4": lambda a, b: match(a, b, 1e-4).index,
    }
    if importlib.util.find_spec("emd_module"):
        auction = importlib.import_module("emd_module").emdModule()
        solvers["PointCutMix's auction"] = lambda a, b: auction(a, b, 0.005, 300)[1]
    if importlib.util.find_spec("torch_linear_assignment"):
        exact = importlib.import_module("torch_linear_assignment").batch_linear_assignment
        solvers["torch-linear-assignment"] = lambda a, b: exact(torch.cdist(a, b))
    return solvers


def measure_cpu_solvers(pairs: Pairs, points: int, count: int, solver_count: int) -> Rows:
    """Yield a row for each of the first `solver_count` solvers, with one call per pair."""
    clouds, costs = pairs(count, points), {}

    def record_costs(name: str, solve: Callable[[Tensor, Tensor], float]) -> None:
        costs[name] = list(map(solve, *clouds))

    chosen = list(build_cpu_solvers().items())[:solver_count]
    calls = {name: partial(record_costs, name, solve) for name, solve in chosen}
    times = time_interleaved(calls, 3 if points <= 1024 else 1, warm_up=0)
    reference = next(iter(times))
    for name, total in times.items():
        excess = np.mean(np.divide(costs[name], costs[reference]) - 1).clip(0)
        yield [points, name, total / count, f"{times[reference] / total:.1f}x", f"{excess:.4%}"]


def print_peers_table(pairs: Pairs, device: str) -> None:
    if device == "cpu":
        list(measure_cpu_solvers(pairs, 128, 1, 6))
        runs = [(1024, 24, 6), (512, 24, 2), (2048, 12, 2), (4096, 6, 2)]
        header = ["points", "solver", "ms a pair", "speed against POT", "cost over the optimum"]
        print_table(
            f"One thread, {get_instruction_set()}",
            header,
            (row for run in runs for row in measure_cpu_solvers(pairs, *run)),
        )
        return
    batches = [
        [x.cuda() for x in batch]
        for batch in zip(*(x.split(32) for x in pairs(128, 1024)), strict=True)
    ]
    solvers = build_gpu_solvers()
    batch_times = [
        time_interleaved({n: partial(f, *batch) for n, f in solvers.items()}, 3)
        for batch in batches
    ]
    times = {name: float(np.mean([t[name] for t in batch_times])) for name in solvers}
    a, b = batches[0]
    best = match(a, b, 1e-4).distance.mean(1)
    rows = []
    for name, solve in solvers.items():
        index = solve(a, b).long()
        cost = (a - b.gather(1, index[..., None].expand_as(b))).norm(dim=-1).mean(1)
        used = np.mean([len(row.unique()) for row in index])
        slower = times[name] / times["`match`"]
        rows.append([name, times[name], f"{slower:.1f}x", used, f"{(cost / best - 1).mean():+.2%}"])
    header = ["solver", "ms a batch", "time against `match`", "targets used", "cost against 1e-4"]
    print_table("Batches of 32 pairs of 1024 points", header, rows)


def time_match(a: Tensor, b: Tensor, device: str, **options: float) -> float:
    call = partial(match, a.to(device), b.to(device), **options)
    return time_interleaved({"": call}, 3 if a.shape[1] <= 4096 else 1, warm_up=device != "cpu")[""]


def print_growth_table(pairs: Pairs, device: str) -> None:
    batch = 24 if device == "cpu" else 32
    times = {n: time_match(*pairs(batch, n), device) for n in (2**k for k in range(7, 15))}
    header = ["points", *map(str, times), "16384 over 1024"]
    row = ["ms", *times.values(), times[16384] / times[1024]]
    print_table(f"Batch of {batch}, {describe_device(device)}", header, [row])
    batches = [1, 8, 32, 128, 512]
    row = ["ms", *(time_match(*pairs(count, 1024), device) for count in batches)]
    print_table(f"1024 points, {describe_device(device)}", ["pairs", *map(str, batches)], [row])


def print_families_table(pairs: Pairs, device: str) -> None:
    options = {"default": {}, "squared": {"squared": True}, "1e-4": {"tolerance": 1e-4}}
    a, b = pairs(16 if device == "cpu" else 32, 1024)
    baseline = {name: time_match(a, b, device, **option) for name, option in options.items()}
    rows = (
        [family, *(time_match(*make(a, b), device, **o) / baseline[n] for n, o in options.items())]
        for family, make in FAMILIES.items()
    )
    title = f"Time against the usual, 1024 points, {describe_device(device)}"
    print_table(title, ["input", *options], rows)


def print_distances_table(pairs: Pairs, device: str) -> None:
    a, b = (x.to(device) for x in pairs(24, 1024))
    calls = {
        "`emd`, 8 pairs of 1024 points": partial(emd, a[:8], b[:8]),
        "`pairwise_emd`, 24 by 24 clouds of 1024 points": partial(pairwise_emd, a, b),
    }
    times = time_interleaved(calls, 1, warm_up=device != "cpu")
    print_table(f"Distances, {describe_device(device)}", ["call", "ms"], times.items())


def time_unequal_sizes(a: Tensor, b: Tensor, m: int, squared: bool = False) -> dict[str, float]:
    """Return the ms a pair of `emd` with m points of `b`, with all of them, and by repetition.

    Repetition matches both clouds at the least common multiple of their sizes, if that is small.
    """
    solve = partial(emd, squared=squared)
    n, smaller = a.shape[1], b[:, :m].contiguous()
    calls = {"unequal": partial(solve, a, smaller), "equal": partial(solve, a, b)}
    if (multiple := math.lcm(n, m)) <= min(4 * n, MAX_POINTS):
        repeated = (x.repeat_interleave(multiple // x.shape[1], 1) for x in (a, smaller))
        calls["repetition"] = partial(solve, *repeated)
    times = time_interleaved(calls, 3 if n <= 4096 else 1, warm_up=0)
    return {name: time / len(a) for name, time in times.items()}


def measure_sizes(pairs: Pairs, n: int, m: int) -> list[object]:
    a, b = pairs(max(min(24, 65536 // n), 2), n)
    times = time_unequal_sizes(a, b, m)
    ratios = [times["unequal"] / times.get(name, math.nan) for name in ("equal", "repetition")]
    return [n, m, times["unequal"], *("" if math.isnan(x) else f"{x:.2f}x" for x in ratios)]


def measure_hard_inputs(pairs: Pairs, n: int, m: int) -> Rows:
    a, b = pairs(8, 2 * n)
    shuffled = a[:, torch.randperm(2 * n, generator=torch.Generator().manual_seed(0))]
    inputs = {"two shapes": (a[:, :n], b[:, :n]), "two samples of one shape": shuffled.chunk(2, 1)}
    for name, clouds_of_pair in inputs.items():
        row: list[object] = [name]
        for squared in (False, True):
            times = time_unequal_sizes(*clouds_of_pair, m, squared)
            row += [times["unequal"], f"{times['unequal'] / times['equal']:.2f}x"]
        yield row


def print_sizes_table(pairs: Pairs, _: str) -> None:
    size_pairs = [(64, 63), (256, 255), (512, 256), (1024, 3), (1024, 512), (1024, 768)]
    size_pairs += [(1024, 1000), (1437, 1024), (4096, 4093), (16384, 2048), (16384, 10007)]
    size_pairs += [(65536, 3), (65536, 40001), (65536, 65535)]
    header = ["N", "M", "ms a pair", "time against N and N", "time against repeated points"]
    rows = (measure_sizes(pairs, n, m) for n, m in size_pairs)
    print_table(f"Unequal sizes, one thread, {get_instruction_set()}", header, rows)

    a, b = pairs(12, 1437)
    a, costs = a[:, :1024], {}
    calls = {
        "POT": lambda: costs.update(exact=list(map(solve_with_pot, a, b))),
        "emd": lambda: costs.update(
            emd=[emd(x[None], y[None]).item() for x, y in zip(a, b, strict=True)]
        ),
    }
    solve_with_pot(a[0, :8], b[0, :8])  # imports POT
    exact, emd_time = (time / len(a) for time in time_interleaved(calls, 1, warm_up=0).values())
    excess = np.mean(np.divide(costs["emd"], costs["exact"]) - 1)
    header = ["POT, ms a pair", "`emd`, ms a pair", "speed against POT", "cost over the optimum"]
    row = [exact, emd_time, f"{exact / emd_time:.1f}x", f"{excess:.4%}"]
    print_table("1024 against 1437 points", header, [row])

    header = ["input", "ms a pair", "against N and N", "squared: ms a pair", "against N and N"]
    print_table("1437 against 1024 points", header, measure_hard_inputs(pairs, 1437, 1024))


def print_threads_table(pairs: Pairs, _: str) -> None:
    def match_with_threads(count: int, a: Tensor, b: Tensor, pairs_per_call: int) -> None:
        torch.set_num_threads(count)
        for batch in zip(a.split(pairs_per_call), b.split(pairs_per_call), strict=True):
            match(*batch)

    rows = []
    for count, points, pairs_per_call in [
        (64, 1024, 64),
        (16, 4096, 1),
        (8, 16384, 1),
        (2, 65536, 1),
    ]:
        runs = {
            str(n): partial(match_with_threads, n, *pairs(count, points), pairs_per_call)
            for n in (1, 2)
        }
        one, two = (time * pairs_per_call / count for time in time_interleaved(runs, 5).values())
        rows.append([pairs_per_call, points, one, two, f"{one / two:.2f}x"])
    torch.set_num_threads(1)
    header = ["pairs a call", "points", "one thread, ms", "two threads, ms", "gain"]
    print_table(f"Threads, {get_instruction_set()}", header, rows)


def measure_extra_megabytes(points: int, other_points: int) -> float:
    a, b = torch.randn(2, 1, points, 3)
    emd(a[:, :8], b[:, :8])
    before = read_peak_megabytes()
    emd(a, b[:, :other_points] + 1)
    return read_peak_megabytes() - before


def print_memory_table(_pairs: Pairs, _device: str) -> None:
    def measure_in_new_process(n: int, m: int) -> float:
        script = f"from benchmarks.matching import measure_extra_megabytes as f; print(f({n}, {m}))"
        return float(subprocess.check_output([sys.executable, "-c", script]))

    rows = (
        [n, measure_in_new_process(n, n), measure_in_new_process(n, n - 1)]
        for n in (16384, 32768, 65536)
    )
    print_table("Rise in peak memory, one pair", ["N", "MB against N", "MB against N - 1"], rows)


def print_work_table(pairs: Pairs, _: str) -> None:
    _, *counts = shim.match_counted(*pairs(96, 1024))
    title = "The CUDA kernel under the CPU shim, mean of 96 pairs of 1024 points"
    header = ["rounds", "bids", "shortest-path steps", "distance evaluations"]
    print_table(title, header, [[n / 96 for n in counts]])


def main() -> None:
    tables = {
        "peers": print_peers_table,
        "growth": print_growth_table,
        "families": print_families_table,
        "distances": print_distances_table,
        "sizes": print_sizes_table,
        "threads": print_threads_table,
        "memory": print_memory_table,
        "work": print_work_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}")
    parser.add_argument("--root", help="ModelNet40's directory; synthetic shapes without it")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    shapes = load_shapes(args.root)
    torch.set_num_threads(1)
    print_machine()

    def sample_pairs(count: int, points: int) -> tuple[Tensor, Tensor]:
        return sample_clouds(shapes, 2 * count, points).chunk(2)

    for name in args.tables or list(tables)[: None if args.device == "cpu" else 4]:
        tables[name](sample_pairs, args.device)


if __name__ == "__main__":
    main()
