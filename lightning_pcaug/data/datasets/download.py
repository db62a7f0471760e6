"""Downloading and extracting an archive atomically into the cache."""

import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from lightning_pcaug.data.cache.entries import get_cache_directory


def download_archive(name: str, urls: Sequence[str], sha256: str) -> Path:
    """Return the cached directory ``name``, from the first of ``urls`` that serves ``name.zip``."""
    directory = get_cache_directory() / name
    if directory.is_dir():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not directory.is_dir():  # Another run may have finished while this one waited.
            archive = directory.with_name(f"{name}.zip")
            _fetch_archive(archive, urls, sha256)
            with tempfile.TemporaryDirectory(dir=directory.parent, prefix="partial-") as temporary:
                with zipfile.ZipFile(archive) as members:
                    members.extractall(temporary)  # Strips ".." and roots; makes no links.
                Path(temporary, name).rename(directory)
    return directory


def _fetch_archive(archive: Path, urls: Sequence[str], sha256: str) -> None:
    import pooch

    failures = []
    for url in urls:
        try:
            pooch.retrieve(
                url,
                f"sha256:{sha256}",
                archive.name,
                archive.parent,
                progressbar=sys.stderr.isatty(),
            )
        except (OSError, ValueError) as error:
            failures.append(f"  {url}: {error}")
        else:
            return
    raise RuntimeError(
        "\n".join([f"could not download {archive.name}:", *failures])
        + f"\nDownload it manually (SHA-256 {sha256}) and save it as {archive}, "
        "or set root to a copy that you have unpacked."
    )
