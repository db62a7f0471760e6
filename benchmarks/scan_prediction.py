"""Time and peak memory of `pcaug predict` on whole scans, from the input file to the output file.

python -m benchmarks.scan_prediction --millions 0.25 1 [--files survey.laz] [--ckpt_path CKPT]
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import laspy
from torch import Tensor

from lightning_pcaug.cli import main as run_pcaug
from lightning_pcaug.data.scenes.synthetic import POINTS_PER_SQUARE_METRE, write_synthetic_tile
from lightning_pcaug.protocol import ModelAdapter


def train_checkpoint(directory: Path) -> Path:
    """Return a checkpoint with the network and the crops of `scenes`, after one step."""
    write_synthetic_tile(directory / "tiles/0.laz", seed=0)
    flags = [f"--data.root={directory / 'tiles'}", f"--trainer.default_root_dir={directory}"]
    flags += ["--data.steps_per_epoch=1", "--data.val_fraction=0", "--trainer.max_epochs=1"]
    with redirect_stdout(sys.stderr):
        run_pcaug(["fit", "--config=scenes", *flags])
    return next(directory.glob("*/checkpoints/last.ckpt"))


def measure_prediction(checkpoint: Path, file: Path, output: Path) -> tuple[float, float, float]:
    """Return the CPU seconds in all and in the network, and this process's peak memory in GB."""
    compute_logits, network_seconds = ModelAdapter.compute_logits, []

    def time_logits(model: ModelAdapter, *inputs: Tensor) -> Tensor:
        start = time.process_time()
        logits = compute_logits(model, *inputs).cpu()
        network_seconds.append(time.process_time() - start)
        return logits

    start = time.process_time()
    with patch.object(ModelAdapter, "compute_logits", time_logits), redirect_stdout(sys.stderr):
        run_pcaug(["predict", f"--ckpt_path={checkpoint}", str(file), f"--output={output}"])
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return time.process_time() - start, sum(network_seconds), peak_bytes / 1e9


def call_in_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` in a forked process, so that its memory counts for no later measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="*", default=[0.25, 1])
    parser.add_argument("--files", type=Path, nargs="*", default=[], help="LAS or LAZ scans")
    parser.add_argument("--ckpt_path", type=Path, help="by default the network of `scenes`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory, files = Path(name), list(args.files)
        checkpoint = args.ckpt_path or call_in_process(train_checkpoint, directory)
        for millions in args.millions:
            files.append(directory / f"synthetic-{millions:g}M.laz")
            size = round((1e6 * millions / POINTS_PER_SQUARE_METRE) ** 0.5)
            call_in_process(write_synthetic_tile, files[-1], 1, size)
        print("| scan | points | CPU seconds | µs per point | in the network | peak GB |")
        print("|---|---|---|---|---|---|")
        for index, file in enumerate(files):
            output = directory / f"labelled-{index}{file.suffix}"
            seconds, network, peak = call_in_process(measure_prediction, checkpoint, file, output)
            with laspy.open(file) as reader:
                count = reader.header.point_count
            print(
                f"| {file.name} | {count:,} | {seconds:.1f} | {1e6 * seconds / count:.1f} | "
                f"{network / seconds:.0%} | {peak:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
