"""The classifier's arguments that follow from the datamodule."""

from collections.abc import Collection

from lightning_pcaug.config.classes import find_class, get_flag_parameters
from lightning_pcaug.config.names import Config

# The datamodule's attribute for each argument.
LINKED_ARGUMENTS = {
    "in_channels": "num_channels",
    "num_classes": "num_classes",
    "num_parts": "num_parts",
    "num_categories": "num_categories",
}


def get_linked_arguments(
    classifier: object, datamodule: object, given_names: Collection[str], is_restored: bool
) -> Config:
    """Return the values that `datamodule` has for the classifier's arguments.

    Args:
        classifier: The module's `classifier` setting, if it has one.
        datamodule: The datamodule.
        given_names: The names of the settings that files and flags give.
        is_restored: Whether the module's weights come from `ckpt_path`.
    """
    if not (isinstance(classifier, dict) and "class_path" in classifier):
        return {}
    parameters, linked = get_flag_parameters(find_class(classifier["class_path"], (object,))), {}
    for name in (name for name in LINKED_ARGUMENTS if name in parameters):
        stated = classifier["init_args"].get(name)
        value = getattr(datamodule, LINKED_ARGUMENTS[name], None)
        is_given = f"model.classifier.{name}" in given_names and stated is not None
        # The data may hold only some of a restored segmenter's parts.
        if name == "num_parts" and is_restored and "model.classifier" not in given_names:
            value = stated or value
        if is_given and value not in (None, stated):
            raise ValueError(f"{name} is given as {stated}, but the data has {value}")
        if value is not None:
            linked[name] = value
        elif name == "num_classes" and not (is_given or is_restored):
            raise ValueError(
                f"{type(datamodule).__name__} does not say how many classes it has. Files need "
                "class directories or --data.annotations_file. For your own datamodule, set its "
                "num_classes in __init__, or pass --model.classifier.num_classes"
            )
    return linked
