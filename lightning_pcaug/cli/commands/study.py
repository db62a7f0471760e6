"""`pcaug study`."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lightning_pcaug.cli.commands import run_configuration
from lightning_pcaug.cli.commands.compare import BASELINE_HELP, COLUMNS_HELP
from lightning_pcaug.cli.parser import SettingsParser
from lightning_pcaug.config.command_line import Argument, CommandLine
from lightning_pcaug.config.errors import UsageError, create_unknown_flag_error
from lightning_pcaug.config.names import parse_list, split_label
from lightning_pcaug.config.options import BENCHMARK, ROBUSTNESS_OPTIONS, SECTIONS, TRAINING_OPTIONS
from lightning_pcaug.config.presets import PRESETS
from lightning_pcaug.experiments.storage import format_directory_name
from lightning_pcaug.experiments.study import runner
from lightning_pcaug.experiments.study.plan import Study, Variant

_DESCRIPTION = """Trains and scores each alternative with each seed. Run it again to continue.

example:
  pcaug study --config pointnet --data.root DIR --vary none conventional cutmix-k --seeds 0 1 2"""
_VARIABLE_FLAGS = (*SECTIONS, *TRAINING_OPTIONS, "config", "ckpt_path")


class _Alternative(NamedTuple):
    name: str
    arguments: list[Argument]


def run_study(argv: Sequence[str]) -> None:
    options = _build_parser().parse(argv)
    robustness = options.robustness or bool(options.drop or options.corruptions or options.root)
    if options.jobs is not None and options.jobs < 1:
        raise UsageError(f"--jobs must be at least 1, got {options.jobs}")
    if options.baseline is not None and not robustness:
        raise UsageError("--baseline is the reference for mCE, which needs --robustness true")
    if options.root and not options.test:
        raise UsageError("--root scores ModelNet-C's test files, which --test false excludes")
    variants = parse_variants(options.arguments, options.vary)
    if any(variant.command_line.values.get("ckpt_path") for variant in variants):
        raise UsageError("a study starts its own runs: pass init_from in place of ckpt_path")
    root = CommandLine(options.arguments).values.get("trainer.default_root_dir") or "runs"
    study = Study(
        name=options.name,
        directory=Path(root, format_directory_name(options.name)),
        variants=variants,
        seeds=options.seeds,
        reseed_data=options.reseed_data,
        test=options.test,
        robustness=robustness,
        corruptions=options.corruptions or [BENCHMARK],
        modelnet_c_root=options.root,
        drop_counts=options.drop,
        baseline=options.baseline,
        columns=options.columns,
        process_count=options.jobs,
    )
    runner.run_study(study, run_configuration)


def _build_parser() -> SettingsParser:
    options = {name: option for name, option in TRAINING_OPTIONS.items() if name != "then_test"}
    parser = SettingsParser("study", options, _DESCRIPTION)
    add, add_list = parser.add_argument, parser.add_list_flag
    add(
        "--vary",
        nargs="+",
        action="append",
        default=[],
        metavar="X",
        help="alternatives: presets, files and FLAG=VALUE, or a FLAG and then its values; "
        "several --vary are crossed",
    )
    add_list("seeds", int, default=[0, 1, 2], help="the seeds of each alternative (0 1 2)")
    parser.add_boolean_flag("reseed_data", "make data.seed follow the seed")
    parser.add_boolean_flag("test", "test each run's best checkpoint", default=True)
    parser.add_boolean_flag("robustness", "also score under corruptions")
    corruptions_help = f"{ROBUSTNESS_OPTIONS['corruptions'].help} ({BENCHMARK})"
    add_list("corruptions", is_free_text=True, help=corruptions_help)
    add("--root", metavar="X", help=ROBUSTNESS_OPTIONS["root"].help)
    add_list("drop", int, default=[], help="also score with N salient points per 1024 removed")
    add("--baseline", metavar="LABEL", help=BASELINE_HELP)
    add_list("columns", is_free_text=True, help=COLUMNS_HELP)
    add("--jobs", type=int, metavar="N", help="concurrent runs; by default one per GPU or core")
    add("--name", default="study", metavar="X", help="the directory and W&B group (study)")
    return parser


def parse_variants(base: Sequence[Argument], axes: Sequence[Sequence[str]]) -> list[Variant]:
    """Return a variant for each combination of one alternative from each `--vary` in `axes`."""
    variants = []
    for alternatives in itertools.product(*map(_parse_axis, axes)):
        arguments = [argument for each in alternatives for argument in each.arguments]
        command_line = CommandLine([*base, *arguments])
        name = " ".join(each.name for each in alternatives)
        variants.append(Variant(name or "+".join(command_line.presets) or "run", command_line))
    return variants


def _parse_axis(words: Sequence[str]) -> list[_Alternative]:
    """Parse a flag's name followed by its values, or else one alternative from each word."""
    words = parse_list(words, is_free_text=True) or words
    name, *values = words
    is_flag = re.fullmatch(r"[\w.]+\+?", name) and name.partition(".")[0] in _VARIABLE_FLAGS
    if name != "seed_everything" and (not is_flag or _is_config(name)):
        return [_parse_alternative(word) for word in words]
    _check_flag(name)
    if not values:
        raise UsageError(f"--vary {name} needs the values to try")
    return [_Alternative(f"{name}={value}", [(name, value)]) for value in values]


def _parse_alternative(text: str) -> _Alternative:
    """Parse text such as `pointwolf+cutmix-k` or `strong: cutmix-k model.mixer.p=1`."""
    label, terms = split_label(text)
    try:
        words = [terms] if _is_config(terms) else shlex.split(terms)
    except ValueError as error:
        raise UsageError(f"--vary {text}: {error}") from error
    arguments: list[Argument] = []
    for word in words:
        name, separator, value = word.removeprefix("--").partition("=")
        if separator:
            _check_flag(name)
            arguments.append((name, value))
        else:
            configs = [word] if _is_config(word) else word.split("+")
            arguments += [("config", config) for config in configs]
    return _Alternative(label or " ".join(words) or "base", arguments)


def _is_config(word: str) -> bool:
    return word in PRESETS or os.path.isfile(word)  # Path.is_file raises for an overlong name


def _check_flag(name: str) -> None:
    if name == "seed_everything":
        raise UsageError("seeds are pooled, not compared: give them as --seeds")
    if name == "data.fold_index":
        raise UsageError("folds are pooled, not compared: --data.num_folds runs all of them")
    if name.rstrip("+").partition(".")[0] not in _VARIABLE_FLAGS:
        raise create_unknown_flag_error(name, _VARIABLE_FLAGS)
