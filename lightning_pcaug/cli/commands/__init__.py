"""The subcommands. Each is imported only once it runs, so that help is instant."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_pcaug.config.configuration import Configuration

# Each command's function and summary. The function takes a `Configuration` if the command is in
# `COMMAND_OPTIONS`, and otherwise the arguments.
COMMANDS = {
    "fit": ("training:run_fit", "train, into a new directory under runs/"),
    "study": ("study:run_study", "train and score several methods and seeds, to one table"),
    "validate": ("scoring:run_scoring", "score a checkpoint on the validation split"),
    "test": ("scoring:run_scoring", "score a checkpoint on the test split, class by class"),
    "robustness": ("robustness:run_robustness", "score a checkpoint under corruptions"),
    "predict": ("prediction:run_predict", "classify mesh and point files, or label their points"),
    "export": ("export:run_export", "write a checkpoint as ONNX or a torch.export program"),
    "preview": ("preview:run_preview", "draw what a configuration does to real samples"),
    "compare": ("compare:run_compare", "tabulate finished runs, with mean and spread over seeds"),
    "info": ("info:run_info", "print what was built and what will be used"),
}


def load_function(command: str) -> Callable[[Any], None]:
    function_path, _ = COMMANDS[command]
    return pkgutil.resolve_name(f"{__name__}.{function_path}")


def run_configuration(configuration: "Configuration") -> None:
    load_function(configuration.command)(configuration)
