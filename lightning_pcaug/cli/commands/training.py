"""`pcaug fit`."""

from lightning.pytorch.utilities import rank_zero_only

from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.process import keep_freed_memory
from lightning_pcaug.config.resolution import Source
from lightning_pcaug.evaluation import draw_preview
from lightning_pcaug.experiments import slurm
from lightning_pcaug.experiments.naming import correct_name
from lightning_pcaug.experiments.reports.metrics import (
    format_metric_lines,
    format_metric_name,
    format_metric_value,
    is_fraction,
)
from lightning_pcaug.experiments.settings import flatten_settings
from lightning_pcaug.experiments.training import TrainingResult, train
from lightning_pcaug.protocol import ModelAdapter


def run_fit(configuration: Configuration) -> None:
    config = configuration.config
    if path := slurm.find_requeued_checkpoint(configuration):
        configuration.use_checkpoint(path)
    name = configuration.settings.find("name")
    if not (name and name.origin.source is Source.FLAG):
        config["name"] = correct_name(config["name"], flatten_settings(config))
    if report := configuration.prepare_training():
        rank_zero_only(print)(report, flush=True)
    keep_freed_memory()
    result = train(configuration)
    if result:
        _print_result(configuration, result)


def _print_result(configuration: Configuration, result: TrainingResult) -> None:
    print(f"Run directory: {result.directory}")
    if result.checkpoint_path:
        print(f"Checkpoint: {result.checkpoint_path}")
    if configuration.config["then_test"]:
        module, path = configuration.module, result.directory / "clouds.png"
        primary_name = ModelAdapter(module).task.primary_metric.name
        scores = {key.removeprefix("test/"): value for key, value in result.test_metrics.items()}
        if primary_name in scores:
            # Unlike a percentage, an error needs the other metrics, such as those in its unit.
            for name in [primary_name] if is_fraction(primary_name) else scores:
                print(f"Test {format_metric_name(name)}: {format_metric_value(name, scores[name])}")
        else:
            print(format_metric_lines(result.test_metrics))
        print(f"Picture: {draw_preview(module, configuration.datamodule, path, predicted=True)}")
