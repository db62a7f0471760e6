"""From the geometry in a file to a cloud of fixed size, y up, in the unit ball."""

from lightning_pcaug.data.preprocessing.preparation import Prepared, normalise, prepare_cloud
from lightning_pcaug.data.preprocessing.ranges import OutOfRangeError, check_cloud_range
from lightning_pcaug.data.preprocessing.settings import (
    UNLIKE_FILES,
    Preprocessing,
    Sampling,
    Up,
    parse_preprocessing,
)

__all__ = [
    "UNLIKE_FILES",
    "OutOfRangeError",
    "Prepared",
    "Preprocessing",
    "Sampling",
    "Up",
    "check_cloud_range",
    "normalise",
    "parse_preprocessing",
    "prepare_cloud",
]
