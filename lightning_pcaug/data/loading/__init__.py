"""Finding files, and preparing many of them in parallel."""

from lightning_pcaug.data.loading.listing import decode_class_name, list_input_files
from lightning_pcaug.data.loading.streaming import (
    FileCloud,
    FileFailure,
    get_format_suffix,
    load_clouds,
    stream_clouds,
)

__all__ = [
    "FileCloud",
    "FileFailure",
    "decode_class_name",
    "get_format_suffix",
    "list_input_files",
    "load_clouds",
    "stream_clouds",
]
