"""The `pcaug` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from lightning_pcaug.cli.commands import COMMANDS, load_function, run_configuration
from lightning_pcaug.cli.errors import report_errors
from lightning_pcaug.cli.parser import parse_command_line
from lightning_pcaug.config.options import COMMAND_OPTIONS
from lightning_pcaug.config.presets import format_preset_listing
from lightning_pcaug.config.process import import_lightning, use_loader_start_method


def main(argv: Sequence[str] | None = None) -> None:
    """Run `pcaug` with the arguments `argv`, by default the process's own."""
    argv = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:12}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "pcaug",
        usage="pcaug COMMAND [--config PRESET_OR_FILE ...] [--help]",
        description=f"commands:\n{listing}\n\npresets:\n{format_preset_listing()}",
        epilog="example:\n  pcaug fit --config pointnet --config cutmix-k --data.root DIR",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS, metavar="COMMAND")
    command = parser.parse_args(argv[:1] or ["--help"]).command
    # Last, so that the user's modules are found but cannot shadow a library.
    sys.path.append(os.getcwd())
    with report_errors(command), use_loader_start_method():
        _run_command(command, argv[1:])


def _run_command(command: str, argv: list[str]) -> None:
    if command not in COMMAND_OPTIONS:
        return load_function(command)(argv)
    _, summary = COMMANDS[command]
    command_line = parse_command_line(command, argv, summary)
    import_lightning()
    from lightning_pcaug.cli.commands import settings
    from lightning_pcaug.config.configuration import Configuration

    for name, text in command_line.arguments:
        if name.endswith(".help"):
            settings.print_class_help(name.removesuffix(".help"), text)
            sys.exit(0)
    if "print_config" in dict(command_line.arguments):
        settings.print_config(command, command_line)
        sys.exit(0)
    run_configuration(Configuration(command, command_line))
