"""Expands a study into jobs, each with a directory that is named after its identity."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_pcaug.config.command_line import CommandLine
from lightning_pcaug.experiments.results.loading import StoredRun, load_runs
from lightning_pcaug.experiments.results.scores import get_source
from lightning_pcaug.experiments.storage import (
    SUMMARY_FILE,
    compute_file_digest,
    format_directory_name,
)


@dataclass(frozen=True)
class Variant:
    """One row of a study: its label, and the arguments of `pcaug fit` that train it."""

    name: str
    command_line: CommandLine


@dataclass(frozen=True)
class Study:
    """What to train and score.

    Attributes:
        name: The W&B group of the runs.
        reseed_data: Whether `data.seed` follows the seed.
        corruptions: The values of `--corruptions` in the robustness evaluation.
        modelnet_c_root: The directory of ModelNet-C's files, if robustness is measured on them.
        drop_counts: The numbers of salient points to drop in the robustness evaluation.
        baseline: The label of the row that mCE is relative to.
        columns: The columns of the comparison; by default the informative ones.
        process_count: The number of concurrent runs; by default one per GPU or core.
    """

    name: str
    directory: Path
    variants: Sequence[Variant]
    seeds: Sequence[int]
    reseed_data: bool
    test: bool
    robustness: bool
    corruptions: Sequence[str]
    modelnet_c_root: str | None
    drop_counts: Sequence[int]
    baseline: str | None
    columns: Sequence[str] | None
    process_count: int | None

    @property
    def commands(self) -> list[str]:
        is_enabled = {"fit": True, "test": self.test, "robustness": self.robustness}
        return [command for command in is_enabled if is_enabled[command]]

    @property
    def robustness_split(self) -> str:
        """A study without tests does not use the test split under corruption either."""
        return "test" if self.test else "validation"


@dataclass(frozen=True)
class VariantReport:
    """What a process learned by building a variant.

    Attributes:
        name: The variant's name, without overridden presets.
        digest: Identifies its settings, data, labels and code, but not its name.
        has_data_digests: Whether the datamodule supplied the digests of its splits.
        fold_count: The number of folds to run; 0 without `data.num_folds`, or if the variant
            gives `data.fold_index`.
        gpus: The ids of the visible GPUs; empty if the variant trains on a CPU.
    """

    name: str
    digest: str
    code_digests: dict[str, str]
    has_data_digests: bool
    fold_count: int
    thread_count: int
    gpus: list[str]


@dataclass(frozen=True)
class Job:
    """One replicate of one variant. `corruption_digests` identify the study's corruptions."""

    study: Study
    variant: VariantReport
    title: str
    directory: Path
    command_line: CommandLine
    corruption_digests: Mapping[str, str]

    def load_finished_run(self) -> StoredRun | None:
        """Return the newest finished run, unless its code has changed since."""
        if not any(self.directory.glob(f"*/{SUMMARY_FILE}")):
            return None
        run = load_runs([self.directory])[-1]
        return None if _has_changed_late_import(run) else run

    def list_pending_commands(self) -> list[str]:
        if not (run := self.load_finished_run()):
            return self.study.commands
        study, scores = self.study, run.scores
        source = get_source(study.robustness_split, bool(study.modelnet_c_root))
        is_completed = {
            "fit": True,
            "test": "test" in scores.completed,
            "robustness": scores.has_robustness(source, self.corruption_digests, study.drop_counts),
        }
        return [command for command in study.commands if not is_completed[command]]


def _has_changed_late_import(run: StoredRun) -> bool:
    """Check the modules that only training imported, which the variant's digest cannot cover."""
    return any(
        Path(file).is_file() and compute_file_digest(Path(file)) != run.identity.code_digests[name]
        for name, file in run.late_imports.items()
    )


def find_variant_directory(study: Study, variant: VariantReport) -> Path:
    """Return the existing directory with the variant's digest, under any label, or a new path."""
    new_path = study.directory / f"{format_directory_name(variant.name)}-{variant.digest}"
    return min(study.directory.glob(f"*-{variant.digest}"), default=new_path)


def list_jobs(
    study: Study, reports: Sequence[VariantReport], corruption_digests: Mapping[str, str]
) -> list[Job]:
    """Return the jobs by seed and fold, so that an interrupted study covers every variant."""
    jobs = []
    folds = range(max(1, *(report.fold_count for report in reports)))
    variants = list(zip(study.variants, reports, strict=True))
    for seed, fold, (variant, report) in itertools.product(
        dict.fromkeys(study.seeds), folds, variants
    ):
        if fold >= max(1, report.fold_count):
            continue
        title = f"{report.name}, seed {seed}"
        replicate_name, replicate = f"seed-{seed}", {"seed_everything": seed}
        if study.reseed_data:
            replicate_name, replicate["data.seed"] = f"seed-{seed}-and-data", seed
        if report.fold_count:
            title += f", fold {fold}"
            replicate_name, replicate["data.fold_index"] = f"{replicate_name}-fold-{fold}", fold
        directory = find_variant_directory(study, report) / replicate_name
        settings = {
            "name": report.name,
            "then_test": "false",
            "trainer.default_root_dir": directory,
            "trainer.enable_progress_bar": "false",
            "wandb.group": variant.command_line.values.get("wandb.group") or study.name,
        }
        command_line = variant.command_line.extend(settings | replicate)
        jobs.append(Job(study, report, title, directory, command_line, corruption_digests))
    return jobs
