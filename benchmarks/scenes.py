"""Times scene augmentation beside Pointcept and torch-pointcloud, if they are on PYTHONPATH.

    python -m benchmarks.scenes [SECTION ...] [--sweeps DIRECTORY] [--device cuda] [--seed N]

CPU times are for one thread. The implementations take turns on fresh copies of the same input.
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import scenes_peers as peers
from benchmarks.common import print_machine, print_table
from benchmarks.scenes_data import Scene, generate_room, generate_sweep, read_sweep
from lightning_pcaug.augment.scenes import build_augmentation

SECTIONS = ("pipelines", "batch", "transforms", "mixers", "scaling", "memory")
SCALING_SIZES = (50_000, 200_000, 800_000, 3_200_000)
WARM_UP_COUNT = 3

# A function to time, and one that prepares its argument outside the timer.
Case = tuple[Callable, Callable[[], object]]


def copy_scene(scene: Scene) -> Scene:
    return {name: values.copy() for name, values in scene.items()}


def convert_scene(scene: Scene, device: str) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(values, device=device) for name, values in scene.items()}


def collate_scenes(scenes: Sequence[Scene], device: str) -> dict[str, torch.Tensor]:
    joined = {name: np.concatenate([scene[name] for scene in scenes]) for name in scenes[0]}
    offset = np.cumsum([len(scene["coord"]) for scene in scenes])
    return convert_scene({**joined, "offset": offset}, device)


class Benchmark:
    """Each `measure_*` method prints the table of one section."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device, self.seed = options, options.device, options.seed
        self.clock = time.thread_time if options.thread_time else time.perf_counter

    def time_cases(self, cases: Mapping[str, Case], repeats: int) -> dict[str, list[float]]:
        """Return the milliseconds of each call of each case."""
        synchronise = torch.get_device_module(self.device).synchronize
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(repeats):
            for name, (function, prepare) in cases.items():
                argument = prepare()
                synchronise()
                start = self.clock()
                function(argument)
                synchronise()
                times[name].append(1e3 * (self.clock() - start))
        return times

    def time_medians(self, cases: Mapping[str, Case], repeats: int) -> dict[str, float]:
        self.time_cases(cases, min(WARM_UP_COUNT, repeats // 3))
        return {name: statistics.median(t) for name, t in self.time_cases(cases, repeats).items()}

    def load_sweeps(self) -> list[Scene]:
        if self.options.sweeps is None:
            return [generate_sweep(self.seed + index) for index in range(12)]
        return [read_sweep(path) for path in sorted(self.options.sweeps.glob("*.la[sz]"))[:12]]

    def generate_rooms(self) -> list[Scene]:
        return [generate_room(200_000, self.seed + index) for index in range(12)]

    def measure_pipelines(self) -> None:
        pointcept, rows = peers.load_pointcept(), []
        for preset, scenes in ("indoor", self.generate_rooms()), ("driving", self.load_sweeps()):
            pipelines = {"ours": build_augmentation(preset)}
            if pointcept:
                pipelines["Pointcept"] = peers.build_pointcept_pipeline(pointcept, preset)
            cases = [{k: (f, partial(copy_scene, x)) for k, f in pipelines.items()} for x in scenes]
            self.time_cases(cases[0], WARM_UP_COUNT)
            times = [self.time_cases(case, 5) for case in cases]
            # Steps are applied with probabilities, so the mean is the cost, not the median.
            means = {name: float(np.mean([scene[name] for scene in times])) for name in pipelines}
            point_count = round(np.mean([len(scene["coord"]) for scene in scenes]))
            rows.append([preset, f"{point_count:,}", *format_comparison(means, ["Pointcept"])])
        header = ["preset", "points", "ours", "Pointcept", "speed-up"]
        print_table("Pipelines on the CPU, mean ms per scene", header, rows)

    def measure_batch(self) -> None:
        rows = []
        for preset, scenes in ("indoor", self.generate_rooms()), ("driving", self.load_sweeps()):
            batch = collate_scenes(scenes, self.device)
            median = self.time_medians({preset: (build_augmentation(preset), batch.copy)}, 15)
            rows.append([preset, len(scenes), f"{len(batch['coord']):,}", median[preset]])
        header = ["preset", "scenes", "points", "ms"]
        print_table(f"One packed batch on {self.device}, median", header, rows)

    def measure_transforms(self) -> None:
        pointcept = peers.load_pointcept() if self.device == "cpu" else None
        torch_pointcloud = peers.load_torch_pointcloud()
        for point_count, repeats in (20_000, 31), (2_000_000, 5):
            room = generate_room(point_count, self.seed)
            as_tensors = partial(convert_scene, room, self.device)
            libraries = {"ours": (peers.build_our_steps(point_count), as_tensors)}
            if pointcept:
                steps = peers.build_pointcept_steps(pointcept, point_count)
                libraries["Pointcept"] = steps, partial(copy_scene, room)
            if torch_pointcloud:
                steps = peers.build_torch_pointcloud_steps(torch_pointcloud, point_count)
                libraries["torch-pointcloud"] = steps, as_tensors
            title = f"Single transforms on {self.device}, {point_count:,} points, median ms"
            self.print_comparison(title, libraries, repeats)

    def measure_mixers(self) -> None:
        sweeps = self.load_sweeps()[:4]
        libraries = {
            "ours": (peers.build_our_mixers(), partial(collate_scenes, sweeps, self.device))
        }
        if torch_pointcloud := peers.load_torch_pointcloud():
            mixers = peers.build_torch_pointcloud_mixers(torch_pointcloud)
            libraries["torch-pointcloud"] = (
                mixers,
                lambda: [convert_scene(x, self.device) for x in sweeps],
            )
        self.print_comparison(f"Mixers on {self.device}, 4 sweeps, median ms", libraries, 15)

    def print_comparison(self, title: str, libraries: Mapping, repeats: int) -> None:
        peer_names = [name for name in libraries if name != "ours"]

        def generate_rows() -> Iterator[list]:
            for step in libraries["ours"][0]:
                cases = {
                    k: (x[step], prepare) for k, (x, prepare) in libraries.items() if step in x
                }
                yield [step, *format_comparison(self.time_medians(cases, repeats), peer_names)]

        print_table(title, ["", "ours", *peer_names, "speed-up"], generate_rows())

    def measure_scaling(self) -> None:
        pipeline, row = build_augmentation("indoor"), []
        for point_count in SCALING_SIZES:
            room = convert_scene(generate_room(point_count, self.seed), self.device)
            row.append(1e6 * self.time_medians({"": (pipeline, room.copy)}, 9)[""] / point_count)
        header = [f"{size:,} points" for size in SCALING_SIZES]
        print_table(f'"indoor" on {self.device}, median ns per point', header, [row])

    def measure_memory(self) -> None:
        """Measure on Linux, in a process whose allocator returns freed memory to the system."""
        if self.device == "cpu" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
            environment = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
            command = [sys.executable, "-m", "benchmarks.scenes", "memory", f"--seed={self.seed}"]
            subprocess.run(
                command, env={**environment, "MALLOC_MMAP_THRESHOLD_": "65536"}, check=True
            )
            return
        pipeline, row = build_augmentation("indoor"), []
        pipeline(convert_scene(generate_room(1000, self.seed), self.device))
        for point_count in SCALING_SIZES:
            room = convert_scene(generate_room(point_count, self.seed), self.device)
            row.append(measure_peak_bytes(partial(pipeline, room), self.device) / point_count)
        header = [f"{size:,} points" for size in SCALING_SIZES]
        print_table(f'"indoor" on {self.device}, peak additional bytes per point', header, [row])


def measure_peak_bytes(function: Callable[[], object], device: str) -> int:
    def read_peak() -> int:
        if device != "cpu":
            return torch.cuda.max_memory_allocated()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    else:
        torch.cuda.reset_peak_memory_stats()
    baseline = read_peak()
    for _ in range(3):
        function()
    return read_peak() - baseline


def format_comparison(times: Mapping[str, float], peer_names: Sequence[str]) -> list[object]:
    """Return our time, each peer's, and our speed-up over the fastest peer."""
    peer_times = [times[name] for name in peer_names if name in times]
    speed_up = f"{min(peer_times) / times['ours']:.1f}x" if peer_times else ""
    return [times["ours"], *(times.get(name, "") for name in peer_names), speed_up]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--sweeps", type=Path, help="a directory of LAZ sweeps; default synthetic")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=1000, help="of the inputs and the draws")
    parser.add_argument("--thread-time", action="store_true", help="count CPU time, not wall time")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")

    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(options.seed)
    if options.sections != ["memory"]:
        print_machine()
    benchmark = Benchmark(options)
    for section in options.sections or SECTIONS:
        getattr(benchmark, f"measure_{section}")()


if __name__ == "__main__":
    main()
