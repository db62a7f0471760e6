"""Times the networks against their textbook forms: python -m benchmarks.networks --root MODELNET40

Each measurement runs in a process of its own, since the allocator is set by the environment.
"""

import argparse
import itertools
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.nn import functional as F

import lightning_pcaug as pcaug
from benchmarks.common import (
    load_shapes,
    print_machine,
    print_table,
    read_peak_megabytes,
    sample_clouds,
    time_interleaved,
)
from lightning_pcaug.config.presets import stack_presets
from tests.models import textbook, textbook_dela, textbook_parts, textbook_pointnext

NETWORKS = ["PointNet", "DGCNN", "PointNet2", "RSCNN", "PointNeXt", "DeLA", "adversarial"]
SEGMENTERS = [
    "PointNetSegmenter",
    "DGCNNSegmenter",
    "PointNet2Segmenter",
    "PointNeXtSegmenter",
    "DeLASegmenter",
]
# The presets that give each small network's arguments.
SMALL_NETWORKS = {
    "DeLA-small": ["dela-small"],
    "DeLASegmenter-small": ["dela-small", "segmentation"],
}
SIZES = ["24x1024", "8x256", "64x256", "8x4096"]
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
DROPS = list(itertools.product([True, False], repeat=2))
Step = Callable[[], object]


def build_training_step(
    network: nn.Module, points: Tensor, labels: Tensor, *category: Tensor
) -> Step:
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        labels.random_(40)  # a memorised batch would fill Adam with slow denormal numbers
        prediction = pcaug.predict(network, points, *category)
        (
            F.cross_entropy(prediction.logits.flatten(0, -2), labels) + prediction.regulariser
        ).backward()
        optimizer.step()

    return run_step


def build_adversarial_steps(fast: bool, points: Tensor, labels: Tensor) -> Step:
    """One step for each of the four equally likely drops; ours go through a real Trainer."""
    module = pcaug.AdversarialModule(pcaug.PointNet(), capture=False)
    if not fast:
        module.classifier = textbook.copy_weights(module.classifier, textbook.PointNet())
        module.generator = textbook.copy_weights(module.generator, textbook.Generator(True))
        step = textbook.AdversarialStep(module.to(points.device))
        return lambda: [step(points, labels, parts) for parts in DROPS]
    if points.is_cpu:  # a GPU computes both parts every time
        drops = itertools.cycle([parts for parts in DROPS for _phase in range(2)])
        module.generator.draw_parts = lambda *_: next(drops)
    disabled_features = [
        "logger",
        "enable_checkpointing",
        "enable_progress_bar",
        "enable_model_summary",
    ]
    trainer = Trainer(
        accelerator=points.device.type,
        devices=1,
        max_epochs=1,
        limit_val_batches=0,
        **dict.fromkeys(disabled_features, False),
    )
    trainer._teardown = lambda: None  # so that the same loop and optimizers can go on
    trainer.fit(module, torch.utils.data.DataLoader([(points, labels)] * 4, batch_size=None))

    def run_epoch() -> None:
        trainer.fit_loop.max_epochs += 1
        trainer.state.fn, trainer.training = TrainerFn.FITTING, True
        trainer.fit_loop.run()

    return run_epoch


def get_size_arguments(name: str) -> dict[str, object]:
    if name not in SMALL_NETWORKS:
        return {}
    arguments = stack_presets(SMALL_NETWORKS[name])["model"]["classifier"]["init_args"]
    return {key: value for key, value in arguments.items() if key != "drop_path"}


def make_step(name: str, fast: bool, points: Tensor, evaluate: bool = False) -> Step:
    torch.manual_seed(0)
    options = get_size_arguments(name)
    name = name.removesuffix("-small")
    labels = torch.randint(40, (len(points),), device=points.device)
    inputs, references = [], textbook
    if name in SEGMENTERS:
        inputs, references, labels = [labels % 16], textbook_parts, labels.repeat(points.shape[1])
    if name.startswith("PointNeXt"):
        references = textbook_pointnext
    fast_options = options
    if name.startswith("DeLA"):  # Its reference has no drop path.
        references, fast_options = textbook_dela, options | {"drop_path": 0}
    if name == "adversarial" and not evaluate:
        return build_adversarial_steps(fast, points, labels)
    network = (
        pcaug.EdgeConvGenerator(drop=0)
        if name == "adversarial"
        else getattr(pcaug, name)(**fast_options)
    )
    if not fast:
        reference = (
            textbook.Generator(True)
            if name == "adversarial"
            else getattr(references, name)(**options)
        )
        network = textbook.copy_weights(network, reference)
    network.to(points.device).train(not evaluate)
    if evaluate:
        return torch.no_grad()(partial(network, points, *inputs))
    return build_training_step(network, points, labels, *inputs)


def measure_network(quantity: str, name: str, points: Tensor, repeats: int) -> list[float]:
    if quantity.startswith("memory"):
        if points.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        else:
            make_step(name, quantity == "memory fast", points[:2, :32])()  # loads the libraries
        before = read_peak_megabytes(points.device.type)
        step = make_step(name, quantity == "memory fast", points)
        step()
        if name != "adversarial":
            step()
        return [read_peak_megabytes(points.device.type) - before]
    evaluate = quantity == "evaluation"
    steps = 4 if name == "adversarial" and not evaluate else 1
    calls = {str(fast): make_step(name, fast, points, evaluate) for fast in (False, True)}
    times = time_interleaved(
        calls, max(repeats // steps, 1), warm_up=1 if steps > 1 or evaluate else 3
    )
    return [time / steps for time in times.values()]


def measure_in_new_process(quantity: str, name: str, points: Tensor, repeats: int) -> list[float]:
    if points.is_cuda:
        return measure_network(quantity, name, points, 5 * repeats)
    environment = {key: value for key, value in os.environ.items() if key not in ALLOCATOR_SETTINGS}
    environment |= ALLOCATOR_SETTINGS if quantity in ("training", "evaluation") else {}
    with tempfile.NamedTemporaryFile() as file:
        torch.save((quantity, name, points, repeats), file.name)
        command = [sys.executable, "-m", __spec__.name, "--job", file.name]
        return json.loads(subprocess.check_output(command, env=environment))


def measure_row(name: str, points: Tensor, columns: list[str], repeats: int) -> list[object]:
    cells: list[object] = [name, "{}x{}".format(*points.shape)]
    for column in columns:
        jobs = ["memory textbook", "memory fast"] if column == "memory" else [column]
        slow, fast = (x for job in jobs for x in measure_in_new_process(job, name, points, repeats))
        digits = 1 if fast < 20 else 0
        cells.append(f"{slow:.{digits}f} / {fast:.{digits}f} = **{slow / fast:.1f}x**")
    return cells


def main() -> None:
    titles = {
        "training": "training step, ms",
        "memory": "peak memory, MB",
        "evaluation": "evaluation, ms",
        "default-allocator": "step with the default allocator, ms",
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="ModelNet40's directory; synthetic shapes without it")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--networks", nargs="+", default=NETWORKS, choices=[*NETWORKS, *SEGMENTERS, *SMALL_NETWORKS]
    )
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="each as BATCHxPOINTS")
    parser.add_argument("--columns", nargs="+", default=list(titles)[:3], choices=list(titles))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.backends.cudnn.allow_tf32 = False  # float32 on both sides
    if args.job:
        print(json.dumps(measure_network(*torch.load(args.job))))
        return
    shapes = load_shapes(args.root)
    print_machine()
    batches = [
        sample_clouds(shapes, *map(int, size.split("x"))).to(args.device) for size in args.sizes
    ]
    rows = (
        measure_row(name, b, args.columns, args.repeats) for b in batches for name in args.networks
    )
    print_table("Textbook / ours", ["network", "batch", *map(titles.get, args.columns)], rows)


if __name__ == "__main__":
    main()
