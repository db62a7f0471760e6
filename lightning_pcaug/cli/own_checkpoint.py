"""Loads the module of `predict` and `export`, also from a checkpoint of the user's own trainer."""

import argparse
from typing import TYPE_CHECKING

from lightning_pcaug.cli.parser import CommandParser
from lightning_pcaug.config.command_line import CommandLine
from lightning_pcaug.config.errors import UsageError

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule


def add_own_checkpoint_flags(parser: CommandParser) -> None:
    """Add the flags that specify what a checkpoint of a plain LightningModule does not store."""
    prefix = "for a checkpoint of your own LightningCLI:"
    parser.add_argument(
        "--config", action="append", default=[], metavar="X", help=f"{prefix} its run's config.yaml"
    )
    for name, noun in ("model", "LightningModule"), ("data", "datamodule"):
        text = f"{prefix} the {noun}'s class, unless --config names it"
        parser.add_argument(f"--{name}", metavar="X", help=text)


def load_checkpoint_module(args: argparse.Namespace) -> "LightningModule":
    """Return the module of `args.ckpt_path` on the CPU, with its training data's attributes."""
    from lightning_pcaug.config.configuration import Configuration
    from lightning_pcaug.data import get_metadata
    from lightning_pcaug.serialization.io import read_checkpoint
    from lightning_pcaug.serialization.loading import load_module
    from lightning_pcaug.serialization.metadata import METADATA_KEY

    arguments = [("config", path) for path in args.config]
    arguments += [(name, text) for name in ("model", "data") if (text := getattr(args, name))]
    checkpoint = read_checkpoint(args.ckpt_path)
    if METADATA_KEY in checkpoint:
        if arguments:
            raise UsageError(f"{args.ckpt_path} holds its own settings: remove --{arguments[0][0]}")
        return load_module(checkpoint, trust=args.trust_checkpoint, for_inference=True)

    arguments += [("ckpt_path", args.ckpt_path), ("trust_checkpoint", str(args.trust_checkpoint))]
    configuration = Configuration("test", CommandLine(arguments))
    configuration.load_weights()
    module, data = configuration.module, get_metadata(configuration.datamodule)
    attributes = {
        "class_names": data.class_names,
        "data_channels": data.channels,
        "preprocessing": data.preprocessing,
    }
    for name, value in attributes.items():
        if getattr(module, name, None) is None:
            setattr(module, name, value)
    return module
