"""Times whole steps through `pcaug fit`: python -m benchmarks.steps --root MODELNET40

Each variant is a process of its own. All start together, with an empty compiler cache, and then
use the device one at a time.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from benchmarks.common import print_machine, print_table
from lightning_pcaug.callbacks.cuda_graph import CapturedSteps
from lightning_pcaug.cli import main as command_line

TEXTBOOK = "tests.models.textbook"
STEPS = {
    "PointNet, PointCutMix-K": ["--config=pointnet", "--config=cutmix-k"],
    "DGCNN, PointCutMix-K": ["--config=dgcnn", "--config=cutmix-k"],
    "adversarial": ["--config=pointnet", "--config=edgeconv-hardness"],
    "symmetry": ["--config=pointnet", "--config=edgeconv-augment"],
}
TEXTBOOK_FLAGS = {
    "PointNet, PointCutMix-K": [f"--model.classifier={TEXTBOOK}.PointNet"],
    "DGCNN, PointCutMix-K": [f"--model.classifier={TEXTBOOK}.DGCNN"],
    "adversarial": [
        f"--model.classifier={TEXTBOOK}.PointNet",
        f"--model.generator={TEXTBOOK}.Generator",
        "--model.generator.edgeconv=true",
    ],
}
FLOAT32, BF16 = "--trainer.precision=32", "--trainer.precision=bf16-mixed"
COMPILED = "--model.compile_networks=true"
VARIANTS = {
    "eager, float32": [FLOAT32, "--model.capture=false"],
    "graph, float32": [FLOAT32],
    "graph, bf16": [BF16],
    "graph, bf16, compiled": [BF16, COMPILED],
    "textbook: graph, bf16, compiled": [BF16, COMPILED, "--model.capture=true"],
}
WARM_UP_STEPS = 10


class StepTimer(Callback):
    """Times the start, then acquires the device lock and times the following steps."""

    shared: Any = None

    def on_fit_start(self, trainer, module) -> None:
        self.start = time.perf_counter()

    def on_train_batch_start(self, trainer, module, batch, batch_idx) -> None:
        barrier, lock, result = self.shared
        if batch_idx in (1, WARM_UP_STEPS, trainer.max_steps - 1):
            torch.zeros((), device=module.device).item()
            now = time.perf_counter()
        if batch_idx == 1:
            result["first"] = now - self.start
        elif batch_idx == WARM_UP_STEPS:
            result["waited"] = True
            barrier.wait()
            lock.acquire()
            result["has_lock"], self.start = True, time.perf_counter()
        elif batch_idx == trainer.max_steps - 1:
            result["ms"] = 1e3 * (now - self.start) / (batch_idx - WARM_UP_STEPS)
            (capture,) = (c for c in trainer.callbacks if isinstance(c, CapturedSteps))
            reason = capture.unsupported_reason
            result["note"] = f" (eager: {reason})" if reason else ""
            lock.release()
            result["has_lock"] = False


def measure_variant(arguments: list[str], barrier: Any, lock: Any, cells: Any, key: Any) -> None:
    from benchmarks.steps import StepTimer  # the class that the command line will import

    result: dict[str, Any] = {}
    StepTimer.shared = barrier, lock, result
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w") as log:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=directory, TORCHINDUCTOR_COMPILE_THREADS="1")
        try:
            with redirect_stdout(log), redirect_stderr(log):
                command_line(["fit", *arguments, f"--trainer.default_root_dir={directory}"])
            cells[key] = f"{result['ms']:.2f} ({result['first']:.1f}){result['note']}"
        except (Exception, SystemExit):
            traceback.print_exc()
            if not result.get("waited"):
                barrier.wait()
            if result.get("has_lock"):
                lock.release()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="ModelNet40's directory; synthetic shapes without it")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--size", default="24x1024", help="BATCHxPOINTS")
    parser.add_argument("--count", type=int, default=100, help="steps timed")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    args, flags = parser.parse_known_args()
    batch, points = map(int, args.size.split("x"))
    steps = WARM_UP_STEPS + args.count + 1
    synthetic = ["--data=SyntheticShapesDataModule", f"--data.train_per_class={steps * batch // 7}"]
    flags += [f"--data.root={args.root}"] if args.root else synthetic
    flags += [f"--data.batch_size={batch}", f"--data.num_points={points}", "--data.val_fraction=0"]
    flags += [f"--trainer.accelerator={args.device}", f"--trainer.max_steps={steps}"]
    flags += [
        "--trainer.callbacks=benchmarks.steps.StepTimer",
        "--trainer.enable_checkpointing=false",
    ]
    flags += ["--trainer.enable_model_summary=false"]
    jobs = {}
    for step, presets in STEPS.items():
        for name in args.variants:
            network_flags = TEXTBOOK_FLAGS.get(step) if "textbook" in name else []
            if network_flags is not None:
                jobs[step, name] = [*presets, *network_flags, *VARIANTS[name], *flags]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        shared = context.Barrier(len(jobs)), context.Lock(), (cells := manager.dict())
        processes = [
            context.Process(target=measure_variant, args=(jobs[k], *shared, k)) for k in jobs
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        results = dict.fromkeys(jobs, "failed") | dict(cells)
        failure_count = len(jobs) - len(cells)
    rows = [[name, *(results.get((step, name), "") for step in STEPS)] for name in args.variants]
    print_machine()
    print_table(f"{args.size}: ms a step (seconds to the first)", ["", *STEPS], rows)
    raise SystemExit(failure_count)


if __name__ == "__main__":
    main()
