"""A LightningModule whose `hparams` and checkpoints hold its settings as plain data."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import AttributeDict
from torch import nn

from lightning_pcaug import internals
from lightning_pcaug.augment import Compose
from lightning_pcaug.serialization import fine_tuning, lightning_cli
from lightning_pcaug.serialization.classes import (
    get_library_base,
    get_parameters,
    is_library_class,
    is_overridden,
)
from lightning_pcaug.serialization.hooks import HookTracker, count_forward_hooks
from lightning_pcaug.serialization.io import adapt_state_dict, find_non_finite, read_checkpoint
from lightning_pcaug.serialization.loading import load_module
from lightning_pcaug.serialization.metadata import (
    METADATA_KEY,
    create_metadata,
    is_required,
    read_metadata,
    restore_networks,
)
from lightning_pcaug.serialization.overrides import OverrideFinder
from lightning_pcaug.serialization.saving import find_overrides, serialize_arguments
from lightning_pcaug.serialization.specification import (
    SCALAR_TYPES,
    Serializable,
    find_modules,
    summarize,
    try_serialize,
)


class SerializableModule(Serializable, LightningModule):
    """The base of the modules. An override of a checkpoint hook need not call `super()`.

    Attributes:
        persistent_attributes: The attributes that a checkpoint stores and restores.
        tracks_attribute_overrides: Whether the first checkpoint calls the constructor again, to
            find the attributes that were changed after construction.
        run_seed: The seed from which each epoch's random numbers are derived.
        run_config: The whole configuration, for a run that `pcaug` started.
        frozen_layers: The paths of the layers that `init_from` froze.
        hook_tracker: Decides which forward hooks are part of the network.
    """

    persistent_attributes: ClassVar[tuple[str, ...]] = ()
    run_time_attributes: ClassVar[tuple[str, ...]] = (
        "run_seed",
        "run_config",
        "frozen_layers",
        "tracks_attribute_overrides",
    )
    tracks_attribute_overrides = True
    # The parameters of this package's constructors, whose `hparams` follow their attributes.
    _library_parameters: frozenset[str] = frozenset()
    # By argument, a config's specification, for a value that cannot be serialized.
    _specifications: Mapping[str, Any] = {}
    # Likewise, for the first value of an argument that has been replaced.
    _original_specifications: Mapping[str, Any] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A callback cannot do this: Lightning skips callbacks for a weights-only checkpoint.
        for name in "on_save_checkpoint", "on_load_checkpoint":
            if is_overridden(cls, name, SerializableModule):
                setattr(
                    cls, name, _chain_hooks(getattr(SerializableModule, name), getattr(cls, name))
                )

    def __init__(self) -> None:
        super().__init__()
        self.run_seed: int | None = None
        self.run_config: dict[str, Any] | None = None
        self.frozen_layers: list[str] = []
        self.hook_tracker = HookTracker()
        self._override_finder = OverrideFinder()
        self._library_parameters = frozenset(get_parameters(get_library_base(type(self))))
        self._specifications = internals.get_configured_arguments()
        # A LightningCLI passes the arguments alone, so `on_load_checkpoint` applies the overrides.
        self._awaits_overrides = bool(self._specifications)
        # A LightningCLI whose config names no class rejects a checkpoint that names one.
        self._stores_class_path = not self._specifications or "_class_path" in self._specifications
        self.refresh_hparams()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self.hook_tracker.add_submodule(value, name)
            # `nn.Module` stores submodules in `_modules`, so the method `loss` would shadow an
            # assigned `self.loss`.
            if callable(getattr(type(self), name, None)):
                vars(self)[name] = value
        if name in self._library_parameters:
            self._update_hparam(name, getattr(self, name))

    def _replace_argument(self, name: str, value: Any) -> None:
        specification = try_serialize(self._init_args[name]) or self._specifications.get(name)
        # A subclass's constructor may be converting its argument, as it will again on loading.
        if specification and not is_library_class(type(self)):
            self._original_specifications = {name: specification, **self._original_specifications}
        self._specifications = {n: v for n, v in self._specifications.items() if n != name}
        super()._replace_argument(name, value)

    def get_init_args(self) -> dict[str, Any]:
        arguments = super().get_init_args()
        for name, value in arguments.items():
            if name not in self._library_parameters and isinstance(value, SCALAR_TYPES):
                # A subclass may read its arguments from `hparams`, which a tuner can change.
                arguments[name] = self.hparams.get(name, value)
            elif is_library_class(type(self)) and callable(getattr(self, name, None)):
                arguments[name] = getattr(self, name)  # also where `None` selected a default
        return {name: _unwrap_transforms(name, value) for name, value in arguments.items()}

    def set_argument_specifications(self, specifications: Mapping[str, Any]) -> None:
        """Record the specifications that arguments were instantiated from, by name."""
        self._specifications = dict(specifications)
        self._awaits_overrides, self._stores_class_path = False, True
        self.refresh_hparams()

    def set_run_config(self, config: dict[str, Any]) -> None:
        """Record the configuration that this module was built from, for its checkpoints."""
        self.run_config = config
        self.set_argument_specifications(config["model"].get("init_args", {}))

    def save_hyperparameters(self, *args: Any, ignore: Any = None, **kwargs: Any) -> None:
        """As Lightning's, but a network is stored as its specification. Calling it is optional."""
        kwargs.setdefault("frame", inspect.currentframe().f_back)  # type: ignore[union-attr]
        ignore = [ignore] if isinstance(ignore, str) else list(ignore or ())
        # Lightning would copy these. `refresh_hparams` adds their specifications.
        networks = [name for name, value in self._init_args.items() if find_modules(value)]
        ignore += [
            name for name in [*networks, *internals.get_submodules(self)] if name not in args
        ]
        super().save_hyperparameters(*args, ignore=ignore, **kwargs)
        self.refresh_hparams()

    def refresh_hparams(self) -> None:
        """Put the current settings in `hparams`, as plain data."""
        for name, value in (dict(self.hparams) | self.get_init_args()).items():
            if name not in self.hparams or find_modules(value):
                self._update_hparam(name, value)
        for name in self._library_parameters & {*vars(self), *internals.get_submodules(self)}:
            self._update_hparam(name, getattr(self, name))

    def _update_hparam(self, name: str, value: Any) -> None:
        value = _unwrap_transforms(name, value)
        if value is not None and name in self._specifications and try_serialize(value) is None:
            value = self._specifications[name]
        self.hparams[name] = summarize(value)

    @property
    def hparams_initial(self) -> AttributeDict:
        """The hyperparameters that loggers receive."""
        public = {name: v for name, v in self.hparams.items() if not name.startswith("_")}
        return AttributeDict(summarize(public))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if METADATA_KEY in checkpoint:  # an override has called `super()`
            return
        weights = checkpoint["state_dict"]
        if name := find_non_finite(self, weights):
            raise FloatingPointError(
                f"{name} holds NaN or infinity, so it is not saved. Check the data for such "
                "values, lower the learning rate, or set gradient_clip_val."
            )
        for name in list(weights):
            weights[internals.remove_compiled_prefixes(name)] = weights.pop(name)
        arguments = self.get_init_args()
        specifications = {**self._original_specifications, **self._specifications}
        serialized = serialize_arguments(arguments, specifications)
        hook_counts = count_forward_hooks(self)
        self._override_finder.hook_counts = self.hook_tracker.count_network_hooks(self)
        if not self._override_finder.hook_counts[""]:  # `wandb.watch` adds a hook to the root
            hook_counts.pop("", None)
        metadata = checkpoint[METADATA_KEY] = {
            **create_metadata(self, self.trainer.datamodule),  # type: ignore[attr-defined]
            **self._find_overrides(arguments, serialized),
            "unserializable_arguments": {
                n: is_required(n, value) for n, value in arguments.items() if n not in serialized
            },
            "forward_hook_counts": hook_counts,
            "generator": try_serialize(internals.get_submodules(self).get("generator")),
            "seed": self.run_seed,
            "run_config": self.run_config,
            **{name: getattr(self, name) for name in self.persistent_attributes},
        }
        class_entry = {"_class_path": metadata["module_class"]} if self._stores_class_path else {}
        checkpoint["hyper_parameters"] = serialized | class_entry
        self._awaits_overrides = False

    def _find_overrides(
        self, arguments: Mapping[str, Any], serialized: Mapping[str, Any]
    ) -> dict[str, Any]:
        if self.tracks_attribute_overrides:
            try:
                return find_overrides(self, arguments, serialized, self._override_finder)
            except Exception as error:  # an error in a user's constructor must not prevent saving
                self.tracks_attribute_overrides = False
                warnings.warn(
                    f"Constructing a second {type(self).__name__} raised {error!r}, so checkpoints "
                    "omit attributes that were changed after construction. Set "
                    "tracks_attribute_overrides = False on the class to skip this step.",
                    stacklevel=2,
                )
        return {}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        metadata = read_metadata(checkpoint)
        if self._awaits_overrides:
            self._awaits_overrides = False
            lightning_cli.complete_restoring(self, metadata, self._specifications)
        checkpoint["state_dict"] = adapt_state_dict(self, checkpoint["state_dict"])
        restore_networks(self, metadata)
        self.run_seed = metadata["seed"]
        fine_tuning.freeze_layers(self, metadata["frozen_layers"])
        for name in self.persistent_attributes:
            setattr(self, name, metadata.get(name))

    def init_from(
        self, checkpoint: Any, data: object = None, freeze_encoder: bool = False
    ) -> fine_tuning.TransferReport:
        """Load pretrained weights for a new run, as the function `init_from` does.

        Args:
            checkpoint: The pretrained checkpoint, in any form that the function takes.
            data: The datamodule of the new run.
            freeze_encoder: Whether the loaded layers before the head stay fixed in training.
        """
        return fine_tuning.init_from(self, checkpoint, data, freeze_encoder)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        fine_tuning.freeze_layers(self, self.frozen_layers)
        return self

    def unfreeze(self) -> Any:
        self.frozen_layers = []
        return super().unfreeze()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = "cpu",
        strict: bool | None = True,
        weights_only: bool | None = True,
        trust: bool = False,
        hparams_file: Any = None,
        **arguments: Any,
    ) -> Self:
        """Instantiate the saved module, as the subclass that was saved, and load its weights.

        Args:
            checkpoint_path: A path, an fsspec URL or a file object.
            map_location: The device of the result.
            strict: Whether the keys of the `state_dict` must match exactly.
            weights_only: Whether to refuse pickled objects, which could run code.
            trust: Whether to import and instantiate any class that the checkpoint names. This can
                run arbitrary code.
            hparams_file: A YAML file of arguments, as plain data, that replace the saved ones.
            **arguments: Constructor arguments that replace the saved ones. A network whose
                arguments the checkpoint could not store must be passed again, as in
                `classifier=MyNet()`.
        """
        checkpoint = read_checkpoint(checkpoint_path, weights_only is not False)
        if hparams_file is not None:
            replacements = yaml.safe_load(Path(hparams_file).read_text())
            if not isinstance(replacements, dict):
                raise ValueError(f"hparams_file must hold a YAML mapping, got {hparams_file}")
            checkpoint["hyper_parameters"] = checkpoint.get("hyper_parameters", {}) | replacements
        return load_module(
            checkpoint,
            cls,
            arguments,
            trust=trust,
            map_location=map_location,
            strict=strict is not False,
        )


def _unwrap_transforms(name: str, value: Any) -> Any:
    """Return the argument `transforms` as the list that a config file has for it."""
    if name != "transforms" or not callable(value):
        return value
    if type(value) is not Compose:
        return [value]
    has_options = any(option for key, option in value.get_settings().items() if key != name)
    return [value] if has_options else list(value.transforms)


def _chain_hooks(first: Callable[..., None], second: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(second)
    def hook(self: SerializableModule, checkpoint: dict[str, Any]) -> None:
        first(self, checkpoint)
        second(self, checkpoint)

    return hook
