"""Runs a study from its variants to its comparison. This process imports no torch."""

import signal
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from lightning_pcaug.experiments import storage
from lightning_pcaug.experiments.reports.comparison import TABLE_SUFFIXES, compare_runs
from lightning_pcaug.experiments.results.baselines import match_baseline
from lightning_pcaug.experiments.study import plan
from lightning_pcaug.experiments.study.plan import Job, Study, VariantReport
from lightning_pcaug.experiments.study.processes import (
    Slot,
    WorkerProcess,
    allocate_slots,
    stop_workers,
    wait_for_any,
)

if TYPE_CHECKING:
    from lightning_pcaug.config.configuration import Configuration

# Runs a configuration's command: `fit`, `test` or `robustness`. It must be picklable.
CommandRunner = Callable[["Configuration"], None]


def run_study(study: Study, run_command: CommandRunner) -> None:
    """Run the unfinished jobs of `study`, then print and write the comparison.

    A failed job stops no other. `ValueError` lists the failures after the comparison is written.
    """
    corruption_digests = {}
    if study.robustness:
        corruption_digests = WorkerProcess("inspect_corruptions", study).get_result()
    reports = _inspect_variants(study)
    if study.baseline is not None:
        match_baseline(study.baseline, [report.name for report in reports])
    jobs = plan.list_jobs(study, reports, corruption_digests)
    study.directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(study.directory / ".lock", timeout=0):
            for report in reports:
                _rename_runs(study, report)
            failures = _run_pending_jobs(study, jobs, run_command)
            _write_comparison(study, sorted(jobs, key=lambda job: reports.index(job.variant)))
    except Timeout as error:
        raise ValueError(
            f"a study is running in {study.directory}: wait, or give another --name"
        ) from error
    if failures:
        summary = f"{len(failures)} of {len(jobs)} runs failed; running it again retries them."
        raise ValueError("\n".join([summary, *failures]))


def _inspect_variants(study: Study) -> list[VariantReport]:
    """Build each variant in its own process, so that its digest covers only its own imports."""
    reports: dict[str, VariantReport] = {}
    for variant in study.variants:
        try:
            report = WorkerProcess("inspect_variant", variant, study).get_result()
        except ValueError as error:
            raise type(error)(f"{variant.name}: {error}") from error
        if duplicate := reports.get(report.digest):
            raise ValueError(
                f"{duplicate.name} and {variant.name} have the same settings. Note that the base's "
                "files and flags override an alternative's presets."
            )
        reports[report.digest] = report
    return list(reports.values())


def _rename_runs(study: Study, variant: VariantReport) -> None:
    directory = plan.find_variant_directory(study, variant)
    for path in storage.find_files(directory, storage.SUMMARY_FILE):
        if (summary := storage.read_file(path))["name"] != variant.name:
            storage.write_json(path, summary | {"name": variant.name})


def _run_pending_jobs(study: Study, jobs: Sequence[Job], run_command: CommandRunner) -> list[str]:
    pending = [job for job in jobs if job.list_pending_commands()]
    gpus = max((job.variant.gpus for job in jobs), key=len)
    slots = allocate_slots(len(pending), jobs[0].variant.thread_count, gpus, study.process_count)
    text = f"{len(jobs)} runs, {len(jobs) - len(pending)} of them finished before"
    if pending:
        resources = f"{len(gpus)} GPU(s)" if gpus else f"{slots[0].thread_count} thread(s) each"
        text += f"; {len(slots)} at a time, on {resources}"
    print(f"{text}.", flush=True)
    if any(job.directory.exists() and not job.variant.has_data_digests for job in jobs):
        print(
            "Earlier runs are reused without checking their data, because the datamodule supplies "
            "no split digests. If the data has changed, give another --name.",
            flush=True,
        )
    return _run_jobs(pending, slots, run_command)


def _run_jobs(jobs: Sequence[Job], slots: Sequence[Slot], run_command: CommandRunner) -> list[str]:
    """Run each job in the next free slot. Return a line of text for each that failed."""
    pending, free_slots, failures = deque(jobs), list(slots), []
    running: dict[WorkerProcess, tuple[Job, Slot]] = {}
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for finished_count in range(1, len(jobs) + 1):
            while pending and free_slots:
                job, slot = pending.popleft(), free_slots.pop()
                print(f"{job.title} started in {job.directory}", flush=True)
                running[WorkerProcess("run_job", job, slot, run_command)] = job, slot
            worker = wait_for_any(running)
            job, slot = running.pop(worker)
            free_slots.append(slot)
            try:
                worker.get_result()
                line = f"{job.title} finished"
            except ValueError as error:
                line = f"{job.title} failed: {error} (see {job.directory / 'output.log'})"
                failures.append(line)
            print(f"[{finished_count}/{len(jobs)}] {line}", flush=True)
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        stop_workers(running)
    return failures


def _write_comparison(study: Study, jobs: Sequence[Job]) -> None:
    if directories := [run.directory for job in jobs if (run := job.load_finished_run())]:
        comparison = compare_runs(directories, study.baseline, columns=study.columns)
        print(f"\n{comparison}", flush=True)
        suffixes = (*TABLE_SUFFIXES, ".png", ".pdf")
        paths = [study.directory / f"comparison{suffix}" for suffix in suffixes]
        curves = []
        if comparison.list_curve_columns():
            curves = [study.directory / name for name in ("curves.png", "curves.pdf")]
        comparison.write(paths, overwrite=True, curves=curves)
        print(f"\nWrote {', '.join(map(str, paths + curves))}")
        print(f"Checkpoints: {study.directory / '*/*/*/checkpoints'}")
