"""`pcaug validate` and `pcaug test`."""

from typing import Any

from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.data import get_metadata
from lightning_pcaug.evaluation import SplitScores, evaluate_split
from lightning_pcaug.evaluation.las_classes import add_las_class_names
from lightning_pcaug.evaluation.score_tables import build_score_tables, get_confusion
from lightning_pcaug.evaluation.splits import Split
from lightning_pcaug.experiments.reports.figures import plot_confusion
from lightning_pcaug.experiments.reports.metrics import format_metric_lines
from lightning_pcaug.experiments.reports.tables import format_markdown_table, format_percent
from lightning_pcaug.experiments.runs import Run, open_run
from lightning_pcaug.names import decode_name
from lightning_pcaug.protocol import ModelAdapter
from lightning_pcaug.tasks.file_scores import SAMPLED_PREFIX


def run_scoring(configuration: Configuration) -> None:
    """Score the checkpoint on the command's split, and write the results to a new run directory."""
    configuration.load_weights()
    module, datamodule = configuration.module, configuration.datamodule
    split: Split = "test" if configuration.command == "test" else "validation"
    with open_run(configuration) as run:
        scores = evaluate_split(module, run.trainer, datamodule, split)
        if run.is_writer:
            _report_scores(run, ModelAdapter(module, get_metadata(datamodule)), scores)


def _report_scores(run: Run, model: ModelAdapter, scores: SplitScores) -> None:
    results: dict[str, Any] = {**scores.metrics, **model.task.get_output_metadata()}
    results["class_names"] = list(map(decode_name, model.class_names or ()))
    results |= {name: values.tolist() for name, values in scores.tables.items()}
    for table in build_score_tables(model, scores.tables):
        results[table.json_key] = {row[0]: row[-1] for row in table.rows}
        run.log_table(table.name, table.header, table.rows)
        header = [*table.header[:-1], f"{table.header[-1]}, %"]
        rows = [[*row[:-1], format_percent(row[-1])] for row in table.rows]
        run.print(f"{format_markdown_table(header, rows)}\n")
    run.write_scores(results)
    if model.task.labels_each_point:
        is_complete = any(f"/{SAMPLED_PREFIX}" in name for name in scores.metrics)
        points = "every point of the files" if is_complete else "the sampled points"
        run.print(f"Scored on {points}.\n")
    run.print(format_metric_lines(scores.metrics))
    if (confusion := get_confusion(model, scores.tables)) is not None:
        names = add_las_class_names(model.task, model.get_output_names(len(confusion)))
        plot_confusion(confusion.numpy(), names, run.directory / "confusion.png")
    run.print(f"Results: {run.directory}")
