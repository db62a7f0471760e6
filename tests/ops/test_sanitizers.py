import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import shim


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
@pytest.mark.parametrize(
    ("source", "report"),
    [("sanitized_matcher.cpp", "solved 10"), ("sanitized_layers.cpp", r"0 of \d{4} wrong")],
    ids=["matching", "layers"],
)
def test_sanitizers_find_nothing(sanitizer, source, report, tmp_path):
    assert re.fullmatch(report, run_sanitized(sanitizer, source, tmp_path))


def test_sanitizers_find_nothing_in_the_transport_solver(tmp_path):
    source = Path(__file__).with_name("sanitized_transport.cpp")
    assert run_sanitized("address,undefined", source, tmp_path) == "0 failures"


def run_sanitized(sanitizer, source, output_directory):
    """Compile and run `source`, and return its standard output."""
    flags = ["-Og", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    program = shim.compile_source(source, output_directory / "program", *flags)
    # Sanitizer runtimes can collide with a randomised address space.
    command = ["setarch", "-R", program] if sys.platform == "linux" else [program]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()
