"""What a new run inherits from the checkpoint of `--init_from`, besides its weights."""

from lightning_pcaug.config.checkpoint_settings import get_data_settings, get_model_settings
from lightning_pcaug.config.classes import get_flag_parameters
from lightning_pcaug.config.command_line import CommandLine
from lightning_pcaug.config.names import Config, flatten_config, get_class_name
from lightning_pcaug.config.presets import (
    METHOD_KINDS,
    MODULE_CLASSES,
    get_preset_kind,
    stack_presets,
)
from lightning_pcaug.modules import AdaptPointModule, ClassificationModule
from lightning_pcaug.serialization.fine_tuning import get_output_names
from lightning_pcaug.serialization.metadata import CheckpointMetadata
from lightning_pcaug.serialization.paths import is_within

# These select and split one data set, so they are reset for other data.
SELECTION_SETTINGS = (
    *("root", "classes", "train_fraction", "val_fraction", "test_fraction", "split_by", "balance"),
    *("keep_split_duplicates", "sampling", "pool_points", "input_scale", "allow_out_of_range"),
    *("annotations_file", "target_column", "target_type", "group_column", "labelled"),
    *("num_folds", "fold_index", "shots_per_class"),
    *("val_files", "test_files"),
)
# These describe the network's input, so they also apply to another datamodule class.
CLOUD_SETTINGS = ("num_points", "normals", "normalise", "features", "standardise", "batch_size")


class Inheritance:
    """The model and data settings of a pretrained checkpoint that apply to a new run.

    Attributes:
        settings: The inherited settings.
    """

    def __init__(self, metadata: CheckpointMetadata, command_line: CommandLine) -> None:
        self._metadata, self._command_line = metadata, command_line
        self._has_method_preset = any(
            get_preset_kind(name) in METHOD_KINDS for name in command_line.presets
        )
        self._has_new_data = bool(command_line.values.keys() & {"data", "data.root"})
        self._is_user_class = metadata["module_class"] not in MODULE_CLASSES.values()
        # The user's class may be a pretraining method. One that constructs its own classifier is
        # kept, since no other class can rebuild that.
        self._is_class_replaced = (
            self._is_user_class
            and self._has_method_preset
            and "model" not in command_line.values
            and "classifier" in {*metadata["arguments"], *metadata["unserializable_arguments"]}
        )
        self.settings = {"model": self._select_model(), "data": self._select_data()}

    def list_skipped_overrides(self, datamodule: object) -> list[str]:
        """Return the paths of the saved attribute overrides that do not suit the new run."""
        old_names, new_names = get_output_names(self._metadata, datamodule)
        has_other_classes = new_names is None or new_names != old_names
        head_layers = [
            path
            for path, override in self._metadata["attribute_overrides"].items()
            if has_other_classes and is_within(path, "classifier.head") and "value" not in override
        ]
        return [*self._list_replaced_names(), *head_layers]

    def format_notes(self) -> list[str]:
        """Return lines that name the module class and the data settings that were inherited."""
        cls, given, notes = self._metadata["module_class"], self._command_line.values, []
        if self._is_class_replaced:
            notes.append(f"The preset replaces the module class {cls}; --model {cls} keeps it.")
        elif self._is_user_class and "model" not in given:
            notes.append(f"The module class is the checkpoint's, {cls}; --model CLASS replaces it.")
        inherited = [
            f"{key}={value}"
            for key, value in self.settings["data"].get("init_args", {}).items()
            if value is not None and not any(is_within(name, f"data.{key}") for name in given)
        ]
        if inherited and self._has_new_data:
            notes.append(f"Data settings from the checkpoint: {', '.join(inherited)}.")
        return notes

    def _list_replaced_names(self) -> set[str]:
        """Return the saved module's arguments and attributes that a method preset replaces."""
        if not self._has_method_preset:
            return set()
        names = set(get_flag_parameters(AdaptPointModule))
        if self._is_class_replaced:
            metadata = self._metadata
            names |= {*metadata["arguments"], *metadata["unserializable_arguments"]}
            names |= {path.partition(".")[0] for path in metadata["attribute_overrides"]}
        return names - get_flag_parameters(ClassificationModule).keys()

    def _select_model(self) -> Config:
        replaced, metadata = self._list_replaced_names(), self._metadata.copy()
        for key in "arguments", "unserializable_arguments":
            metadata[key] = {k: v for k, v in metadata[key].items() if k not in replaced}
        model = get_model_settings(metadata, self._command_line, is_resuming=False)
        if self._is_class_replaced or (self._has_method_preset and not self._is_user_class):
            del model["class_path"]
        return model

    def _select_data(self) -> Config:
        data = get_data_settings(self._metadata, self._command_line)
        if not (data and self._has_new_data):
            return data
        line = self._command_line
        explicit = dict(flatten_config(stack_presets(line.presets))) | line.values
        class_name = get_class_name(data["class_path"])
        is_same_class = get_class_name(explicit.get("data", class_name)) == class_name
        arguments = {
            key: value
            for key, value in data.get("init_args", {}).items()
            if (key not in SELECTION_SETTINGS if is_same_class else key in CLOUD_SETTINGS)
        }
        return data | {"init_args": arguments}
