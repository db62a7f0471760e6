"""`pcaug preview`."""

from pathlib import Path

from lightning.pytorch import LightningModule

from lightning_pcaug.atomic import check_output_paths, find_unused_path
from lightning_pcaug.cli.commands.study import parse_variants
from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.errors import UsageError
from lightning_pcaug.config.names import flatten_config
from lightning_pcaug.evaluation import draw_preview
from lightning_pcaug.modules import AdversarialModule
from lightning_pcaug.ops.checks import check_count
from lightning_pcaug.serialization.paths import is_within

# Methods may differ in these, which change the batches but not the shapes.
_LOADER_SETTINGS = ("data.batch_size", "data.num_workers", "data.pool_points")


def run_preview(configuration: Configuration) -> None:
    config = configuration.config
    check_count(config["count"], "--count")
    path = Path(config["output"])
    if "output" not in configuration.command_line.values:
        path = find_unused_path(path)
    check_output_paths(path)
    variants = _configure_variants(configuration)
    modules = {name: _load_module(variant) for name, variant in variants.items()}
    datamodule = next(iter(variants.values()), configuration).datamodule
    module = modules or _load_module(configuration)
    datamodule.prepare_data()
    datamodule.setup("fit")
    is_trained = configuration.checkpoint is not None
    draw_preview(module, datamodule, path, config["count"], predicted=is_trained)
    print(f"Picture: {path}")


def _configure_variants(base: Configuration) -> dict[str, Configuration]:
    """Return the configuration of each alternative of `--vary`, by name."""
    if not base.config["vary"]:
        return {}
    variants: dict[str, Configuration] = {}
    for variant in parse_variants(base.command_line.arguments, [base.config["vary"]]):
        if variant.name in variants:
            raise UsageError(f"--vary gives {variant.name!r} more than once")
        variants[variant.name] = Configuration("preview", variant.command_line)
    first, *others = (dict(flatten_config(each.config)) for each in variants.values())
    for name in (name for name in first if is_within(name, "data")):
        if name not in _LOADER_SETTINGS and any(each.get(name) != first[name] for each in others):
            raise UsageError(
                f"--vary draws all methods on the same data, but they differ in {name}: pass "
                f"--{name}, or preview them separately"
            )
    return variants


def _load_module(configuration: Configuration) -> LightningModule:
    module = configuration.module
    if configuration.checkpoint is not None:
        configuration.load_weights()
    elif isinstance(module, AdversarialModule) and list(module.generator.parameters()):
        print(f"{type(module.generator).__name__} is untrained: pass ckpt_path for a trained one.")
    return module
