"""A full disk stops `pcaug fit` with one line, and leaves no partial file."""

import csv
import logging
from pathlib import Path

import pytest
import yaml

from tests.cli.conftest import TINY_NET, run_fit
from tests.disk import limit_file_size

LONG_LOG = ["--trainer.enable_checkpointing=false", "--trainer.max_epochs=80"]


@pytest.mark.parametrize(
    ("byte_limit", "flags", "expected_names"),
    [
        (500, [], set()),
        (6000, [], {"config.yaml"}),
        (6000, LONG_LOG, {"config.yaml"}),
    ],
    ids=["config", "checkpoint", "metrics"],
)
def test_fit_reports_a_full_disk_in_one_line(byte_limit, flags, expected_names, capsys, request):
    # The limit also applies to the files in which pytest captures the log.
    logging.disable()
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    one_line = r"^pcaug fit: error: .*File too large.*$"
    with pytest.raises(SystemExit, match=one_line), limit_file_size(byte_limit):
        run_fit(flags=[TINY_NET, *flags])
    files = {path.name: path for path in Path("runs").rglob("*") if path.is_file()}
    assert files.keys() - {"metrics.csv"} == expected_names
    if "config.yaml" in files:
        assert yaml.safe_load(files["config.yaml"].read_text())["name"] == "run"
    if flags:
        text = files["metrics.csv"].read_text()
        assert text.endswith("\n")
        assert len({len(row) for row in csv.reader(text.splitlines())}) == 1
