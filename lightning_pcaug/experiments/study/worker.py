"""What a study's processes do. Importing this starts no threads and does not initialise CUDA."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from lightning_pcaug.callbacks.checkpoints import LAST
from lightning_pcaug.config.command_line import CommandLine
from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.corruptions import parse_corruptions
from lightning_pcaug.data import ModelNetC
from lightning_pcaug.evaluation.robustness import check_corruptible
from lightning_pcaug.experiments import storage
from lightning_pcaug.experiments.identity import (
    compute_code_digests,
    compute_weights_digest,
    identify_corruptions,
    identify_run,
)
from lightning_pcaug.experiments.naming import correct_name
from lightning_pcaug.experiments.results.loading import StoredRun
from lightning_pcaug.experiments.results.versions import list_changed_modules
from lightning_pcaug.experiments.runs import list_callbacks
from lightning_pcaug.experiments.settings import flatten_settings
from lightning_pcaug.experiments.study.plan import Job, Study, Variant, VariantReport
from lightning_pcaug.experiments.study.processes import Slot
from lightning_pcaug.experiments.tracking import open_wandb_session
from lightning_pcaug.experiments.training import select_monitor
from lightning_pcaug.serialization.io import read_checkpoint


def inspect_variant(variant: Variant, study: Study) -> VariantReport:
    """Build the variant and prepare its data, so that an error is raised before any run starts."""
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    configuration = Configuration("fit", variant.command_line)
    config, module = configuration.config, configuration.module
    trainer = config["trainer"]
    if str(trainer["devices"]) != "1" or trainer["num_nodes"] != 1 or trainer["strategy"] != "auto":
        raise ValueError(
            "a study gives each run one device and uses the others for other runs: leave out "
            "devices, num_nodes and strategy, and choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    is_scored = study.test or study.robustness
    if is_scored and (trainer["enable_checkpointing"] is False or trainer["fast_dev_run"]):
        raise ValueError("scoring needs checkpoints: leave them on, or pass --test false")
    if study.robustness:
        check_corruptible(configuration.datamodule)
    configuration.prepare_training()
    monitor = select_monitor(module, config, list_callbacks(configuration.trainer_arguments))
    # Before the data is prepared, as that may import modules only while its cache is empty.
    code_digests = compute_code_digests(flatten_settings(config))
    configuration.datamodule.prepare_data()
    identity = identify_run(config, module, configuration.datamodule, monitor, code_digests)
    # Defaults are left out, so that a release that adds a setting does not change the digest.
    settings = {n: v for n, v in identity.settings.items() if n not in identity.default_settings}
    pretrained = configuration.pretrained_checkpoint or {}  # a checkpoint or a state_dict
    initial_weights = compute_weights_digest(pretrained.get("state_dict", pretrained))
    data = identity.replicate.get("data.seed"), identity.shapes, identity.split_digests
    runs_all_folds = "data.fold_index" not in variant.command_line.values
    return VariantReport(
        name=correct_name(variant.name, identity.settings),
        digest=storage.compute_digest([settings, monitor, data, code_digests, initial_weights]),
        code_digests=code_digests,
        has_data_digests=bool(identity.split_digests),
        fold_count=(identity.settings.get("data.num_folds") or 0) if runs_all_folds else 0,
        thread_count=torch.get_num_threads(),
        gpus=[] if trainer["accelerator"] == "cpu" else list_gpus(),
    )


def inspect_corruptions(study: Study) -> dict[str, str]:
    """Build the study's corruptions, so that an error is raised early. Return their digests."""
    if study.modelnet_c_root:
        ModelNetC(study.modelnet_c_root)
    return identify_corruptions(parse_corruptions(study.corruptions))


def list_gpus() -> list[str]:
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def run_job(job: Job, slot: Slot, run_command: Callable[[Configuration], None]) -> None:
    """Run the job's pending commands, with all output going to its `output.log`."""
    job.directory.mkdir(parents=True, exist_ok=True)
    with (job.directory / "output.log").open("a") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    torch.set_num_threads(slot.thread_count)
    if slot.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpu
    # With this job name, Lightning does not treat the process as a SLURM task.
    os.environ["SLURM_JOB_NAME"] = "interactive"
    commands, run = job.list_pending_commands(), job.load_finished_run()
    if run and not _is_readable(_get_scored_checkpoint(run)):
        commands = job.study.commands
    try:
        with open_wandb_session():
            for command in commands:
                is_training = command == "fit"
                run_command(
                    _configure_training(job) if is_training else _configure_evaluation(job, command)
                )
    finally:
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()  # a forked process runs no exit handlers


def _configure_training(job: Job) -> Configuration:
    configuration = Configuration("fit", job.command_line)
    code_digests = compute_code_digests(flatten_settings(configuration.config))
    if changed := list_changed_modules(job.variant.code_digests, code_digests):
        raise ValueError(f"the code of {', '.join(changed)} changed after the study started")
    if path := _find_resumable_checkpoint(job):
        configuration.use_checkpoint(path)
    return configuration


def _configure_evaluation(job: Job, command: str) -> Configuration:
    study, command_line = job.study, job.command_line
    if command == "robustness":
        corruptions = [("corruptions+", text) for text in study.corruptions]
        options = {"drop": list(study.drop_counts), "split": study.robustness_split}
        options["root"] = study.modelnet_c_root or "null"
        command_line = CommandLine([*command_line.arguments, *corruptions]).extend(options)
    configuration, run = Configuration(command, command_line), job.load_finished_run()
    if run is None:
        raise ValueError("a module that the run imported changed while it was training")
    configuration.use_checkpoint(_get_scored_checkpoint(run))
    return configuration


def _get_scored_checkpoint(run: StoredRun) -> Path:
    return run.directory / storage.CHECKPOINT_DIRECTORY / (run.checkpoint or LAST)


def _find_resumable_checkpoint(job: Job) -> Path | None:
    """Return the newest readable `last.ckpt` that was written after any finished run."""
    for config_path in reversed(
        storage.sort_by_age(job.directory.glob(f"*/{storage.CONFIG_FILE}"))
    ):
        if config_path.with_name(storage.SUMMARY_FILE).exists():
            break
        path = config_path.with_name(storage.CHECKPOINT_DIRECTORY) / LAST
        if path.exists() and _is_readable(path):
            return path
    return None


def _is_readable(checkpoint_path: Path) -> bool:
    try:
        read_checkpoint(checkpoint_path)
    except (ValueError, FileNotFoundError) as error:
        print(f"The training in {checkpoint_path.parents[1]} is repeated: {error}", flush=True)
        return False
    return True
