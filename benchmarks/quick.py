"""Times `pcaug fit --config quick` beside the textbook DGCNN's steps.

    python -m benchmarks.quick --root MODELNET40

Other flags are passed on to `pcaug fit`. The time includes start-up, sampling and the test.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.common import print_machine
from benchmarks.networks import make_step
from lightning_pcaug.config.process import keep_freed_memory

STEPS = 110


def measure_textbook_step() -> float:
    keep_freed_memory()
    step, times = make_step("DGCNN", fast=False, points=torch.randn(24, 1024, 3)), []
    for _ in range(6):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])  # the first ones grow the heap


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--root", required=True, help="ModelNet40's directory")
    args, others = parser.parse_known_args()
    print_machine()
    command = [sys.executable, "-m", "lightning_pcaug", "fit", "--config=quick"]
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        environment = os.environ | {"PCAUG_CACHE_DIR": cache}
        subprocess.run([*command, f"--data.root={args.root}", *others], env=environment, check=True)
        seconds = time.perf_counter() - start
    step = measure_textbook_step()
    print(f"quick took {seconds:.0f} s. A textbook step at 24 x 1024 took {step:.2f} s,")
    print(f"so that is {seconds / step:.0f} such steps; the aim is at most {STEPS}.")


if __name__ == "__main__":
    main()
