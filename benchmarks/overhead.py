"""What is added to a PointNet step: python -m benchmarks.overhead --root MODELNET40"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial

import torch
from lightning.pytorch import Callback

import lightning_pcaug as pcaug
from benchmarks.common import (
    load_shapes,
    measure_seconds,
    print_machine,
    print_table,
    sample_clouds,
    time_interleaved,
)
from benchmarks.networks import build_training_step
from lightning_pcaug.cli import main as command_line

BATCH, POINTS = 24, 1024


class BareStepBetween(Callback):
    """Times everything from one batch's start to the next's, alternating with a bare step."""

    def __init__(self) -> None:
        self.durations: list[tuple[float, float]] = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx) -> None:
        if batch_idx == 0:
            self.bare = build_training_step(pcaug.PointNet(), *(x.clone() for x in batch))
        else:
            self.durations.append((self.bare_seconds, time.perf_counter() - self.start))
        self.bare_seconds = measure_seconds(self.bare)
        self.start = time.perf_counter()

    def on_train_end(self, *_) -> None:
        bare, whole = (
            1e3 * statistics.median(times) for times in zip(*self.durations[10:], strict=True)
        )
        rows = [[bare, whole, f"{whole / bare - 1:+.1%}"]]
        print_table("`pcaug fit` with W&B", ["bare step, ms", "whole step, ms", "added"], rows)


def time_augmentations(points: torch.Tensor) -> None:
    labels, saliency = torch.zeros(BATCH, dtype=torch.int64), torch.rand(BATCH, POINTS)
    mixers = {
        "PointCutMix-R": pcaug.PointCutMix("random", p=1),
        "PointCutMix-K": pcaug.PointCutMix("knn", p=1),
        "PointCutMix-S": pcaug.PointCutMix("saliency", p=1),
        "PointMixup": pcaug.PointMixup(),
        "RSMix": pcaug.RSMix(p=1),
        "SageMix": pcaug.SageMix(),
    }
    network = pcaug.PointNet()
    calls = {
        "PointNet step": build_training_step(network, points, labels),
        "matching every cloud": partial(pcaug.match, points, points.roll(1, 0)),
        "saliency": partial(pcaug.loss_gradient, network, points, labels),
        "scale and shift": partial(pcaug.ScaleAndShift(), points),
        "PointWOLF": partial(pcaug.PointWOLF(), points),
    }
    for name, mixer in mixers.items():
        mixer.needs_matching = False  # timed on its own, above
        calls[name] = partial(mixer, points, labels, saliency)
    times = time_interleaved(calls, 20, warm_up=3)
    rows = ([name, ms, f"{ms / times['PointNet step']:.1%}"] for name, ms in times.items())
    print_table("Mixers without their matching and saliency", ["part", "ms", "of a step"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="ModelNet40's directory")
    root = parser.parse_args().root
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    print_machine()
    time_augmentations(sample_clouds(load_shapes(root), BATCH, POINTS))
    with tempfile.TemporaryDirectory() as directory:
        data = [f"--data.root={root}", f"--data.batch_size={BATCH}", "--data.val_fraction=0"]
        trainer = ["accelerator=cpu", "max_steps=150", f"default_root_dir={directory}"]
        trainer.append("callbacks=benchmarks.overhead.BareStepBetween")
        flags = [f"--trainer.{setting}" for setting in trainer]
        command_line(["fit", "--config=pointnet", "--config=wandb", *data, *flags])


if __name__ == "__main__":
    main()
