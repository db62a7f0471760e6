"""`pcaug robustness`."""

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from lightning_pcaug import evaluation
from lightning_pcaug.augment import CORRUPTIONS, Clouds
from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.corruptions import ParsedCorruption, parse_corruptions
from lightning_pcaug.corruption_error import (
    MODELNET_C_FILES,
    PUBLISHED_BASELINE,
    PUBLISHED_DGCNN,
    Accuracies,
    get_benchmark_scores,
    select_benchmark,
)
from lightning_pcaug.data.contract import check_preprocessing
from lightning_pcaug.data.datasets.modelnet_c import PUBLISHED_SHAPE, ModelNetC, ModelNetCDataModule
from lightning_pcaug.data.metadata import get_metadata
from lightning_pcaug.evaluation.loading import load_model
from lightning_pcaug.evaluation.robustness import check_corruptible, list_skipped_corruptions
from lightning_pcaug.evaluation.splits import collect_split
from lightning_pcaug.experiments.identity import identify_corruptions
from lightning_pcaug.experiments.reports.figures import plot_robustness
from lightning_pcaug.experiments.reports.metrics import format_metric_name, format_metric_value
from lightning_pcaug.experiments.reports.tables import format_markdown_table
from lightning_pcaug.experiments.results.loading import find_robustness_result
from lightning_pcaug.experiments.runs import Run, open_run
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.protocol import ModelAdapter
from lightning_pcaug.serialization.metadata import METADATA_KEY, read_metadata
from lightning_pcaug.tasks import get_labels

_SINGLE_DEVICE = {"devices": 1, "num_nodes": 1, "strategy": "auto"}


def run_robustness(configuration: Configuration) -> None:
    """Score the checkpoint on corrupted clouds, and write the results to a new run directory."""
    config = configuration.config
    for count in config["drop"]:
        check_range(count, "--drop", 0, 1000)
    corruptions = parse_corruptions(config["corruptions"])
    has_benchmark = corruptions.keys() >= set(CORRUPTIONS)
    if config["baseline"] and not has_benchmark:
        raise ValueError("--baseline is the reference for mCE, which needs --corruptions benchmark")
    files = _select_modelnet_c(configuration)
    check_corruptible(configuration.datamodule)
    configuration.load_weights()
    datamodule = configuration.datamodule
    model = ModelAdapter(configuration.module, get_metadata(datamodule))
    if files:
        _validate_modelnet_c_input(model)
        clouds = model.create_clouds(files.clean, files.labels)
    else:
        clouds = collect_split(model, datamodule, config["split"])
    protocol: dict[str, Any] = {
        "shapes": clouds.batch_size,
        "points": clouds.points.shape[1],
        "corruption_seed": MODELNET_C_FILES if files else config["corruption_seed"],
        "data_digest": hashlib.sha256(clouds.points.numpy().tobytes()).hexdigest()[:16],
    }
    skipped = list_skipped_corruptions(model.task) if has_benchmark else []
    if skipped:
        protocol["skipped"] = skipped
        corruptions = {name: each for name, each in corruptions.items() if name not in skipped}
    baselines = {}
    if config["baseline"]:
        baselines[config["baseline"]] = _read_baseline(Path(config["baseline"]), protocol)
    metric = model.task.primary_metric
    is_comparable = has_benchmark and metric.name == "accuracy"
    if is_comparable and _is_published_protocol(configuration, clouds.points):
        baselines[PUBLISHED_BASELINE] = PUBLISHED_DGCNN
    saliency_model = model
    if config["saliency_model"]:
        saliency_model = load_model(config["saliency_model"], configuration.trust)
        saliency_model.bind_data(datamodule)
    configuration.trainer_arguments |= _SINGLE_DEVICE
    with open_run(configuration) as run:
        device = run.trainer.strategy.root_device
        clouds = clouds.to(device)
        inputs = model.module.to(device), clouds.points, get_labels(model.task, clouds)
        batch_size = getattr(datamodule, "batch_size", 32)
        seed = config["corruption_seed"]
        scores = _score_corruptions(model, clouds, corruptions, files, seed, batch_size)
        benchmark = select_benchmark(scores, skipped)
        results = {
            "split": config["split"],
            "measure": metric.name,
            "measure_mode": metric.mode,
            "protocol": protocol,
            "clean": evaluation.compute_score(*inputs, batch_size),
            "corrupted": fmean(map(fmean, benchmark.values())) if benchmark else None,
            "corruptions": scores,
            "definitions": identify_corruptions(corruptions),
            "saliency_drop": evaluation.saliency_accuracies(
                *inputs, config["drop"], saliency_model.module.to(device), batch_size
            ),
            "saliency_model": config["saliency_model"] or "the model tested (white box)",
            "mCE": {
                name: evaluation.mean_corruption_error(scores, baseline, metric.mode)
                for name, baseline in baselines.items()
            },
        }
        _report_results(run, results)


def _score_corruptions(
    model: ModelAdapter,
    clouds: Clouds,
    corruptions: Mapping[str, ParsedCorruption],
    files: ModelNetC | None,
    seed: int,
    batch_size: int,
) -> dict[str, list[float]]:
    """Score the corruptions that `files` holds as stored, and generate the others from `clouds`."""
    scores = {}
    if files:
        stored = [name for name in corruptions if name in CORRUPTIONS]
        scores = evaluation.modelnet_c_accuracies(
            model.module, files, batch_size, corruptions=stored
        )
    return scores | evaluation.corruption_accuracies(
        model.module,
        clouds.points,
        get_labels(model.task, clouds),
        seed,
        batch_size,
        clouds.channels,
        corruptions={name: each.steps for name, each in corruptions.items() if name not in scores},
        up_axis=clouds.up_axis,
    )


def _select_modelnet_c(configuration: Configuration) -> ModelNetC | None:
    """Return the files of a `ModelNetCDataModule`. `--root` is short for that datamodule."""
    config, checkpoint = configuration.config, configuration.checkpoint or {}
    if config["root"] and not isinstance(configuration.datamodule, ModelNetCDataModule):
        configuration.datamodule = ModelNetCDataModule(
            config["root"],
            batch_size=getattr(configuration.datamodule, "batch_size", 32),
            classes=read_metadata(checkpoint)["class_names"]
            if METADATA_KEY in checkpoint
            else None,
        )
    if not isinstance(datamodule := configuration.datamodule, ModelNetCDataModule):
        return None
    if config["split"] != "test" or config["corruption_seed"] or datamodule.corruption:
        raise ValueError(
            "ModelNet-C has fixed test files, which --corruptions selects: leave out --split, "
            "--corruption_seed and --data.corruption"
        )
    config["root"] = str(datamodule.files.directory.resolve())
    return datamodule.files


def _validate_modelnet_c_input(model: ModelAdapter) -> None:
    if len(channels := model.channels or "xyz") != 3:
        raise ValueError(f"ModelNet-C has xyz alone, but the model reads {', '.join(channels)}")
    check_preprocessing(model.metadata.preprocessing, model.preprocessing)


def _is_published_protocol(configuration: Configuration, points: Tensor) -> bool:
    if configuration.config["root"]:
        return points.shape == PUBLISHED_SHAPE
    is_official = getattr(configuration.datamodule, "is_official_hdf5", False)
    is_test = configuration.config["split"] == "test"
    return is_official and is_test and points.shape[1:] == PUBLISHED_SHAPE[1:]


def _read_baseline(path: Path, protocol: dict[str, Any]) -> Accuracies:
    is_file = path.is_file()
    results = json.loads(path.read_text()) if is_file else find_robustness_result(path, protocol)
    if "protocol" not in results or not get_benchmark_scores(results):
        raise ValueError(
            f"{path} holds no robustness results for the benchmark's seven corruptions: run pcaug "
            "robustness on it first"
        )
    if results["protocol"] != protocol:
        raise ValueError(
            f"the baseline was measured on other clouds: {results['protocol']}, not {protocol}"
        )
    return get_benchmark_scores(results)


def _report_results(run: Run, results: dict[str, Any]) -> None:
    metric_name, scores = results["measure"], results["corruptions"]
    format_score = partial(format_metric_value, metric_name)
    level_count = max(map(len, scores.values()))
    header = ["corruption", *(f"level {index + 1}" for index in range(level_count)), "mean"]
    rows = [
        [name, *levels, *[None] * (level_count - len(levels)), fmean(levels)]
        for name, levels in scores.items()
    ]
    run.write_scores(results)
    plot_robustness(results["clean"], scores, metric_name, run.directory / "robustness.png")
    run.log_table("robustness", header, rows)
    cells = [[name, *("" if x is None else format_score(x) for x in row)] for name, *row in rows]
    run.print(format_markdown_table(header, cells))
    text = f"\nClean {format_metric_name(metric_name)}: {format_score(results['clean'])}."
    if results["corrupted"] is not None:
        text += f" Mean corrupted, over the benchmark: {format_score(results['corrupted'])}."
    for name in results["protocol"].get("skipped", ()):
        text += f" The corruption {name} is skipped, since it would change the labels."
    run.print(text)
    for count, score in results["saliency_drop"].items():
        source = results["saliency_model"]
        run.print(f"Without {count} in 1024 points, chosen by {source}: {format_score(score)}")
    for name, error in results["mCE"].items():
        value = "undefined, as it makes no errors" if error is None else f"{error:.3f}"
        run.print(f"mCE against {name}: {value}")
    run.print(f"Results and plot: {run.directory}")
