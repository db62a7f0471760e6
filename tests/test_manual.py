"""The manual's Python examples and the notebooks run, each in an empty directory."""

import multiprocessing
import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from lightning_pcaug.experiments.study.processes import PRELOADED_MODULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def get_page_id(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def extract_examples(page):
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))


def run_script(path, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(path.parent)
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=get_page_id)
def test_examples(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(extract_examples(page))
    # Each page gets a new process, forked from one that has imported the slow libraries.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=run_script, args=(script, dict(os.environ)))
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_draw(path, tmp_path):
    import nbformat
    from nbclient import execute

    notebook = execute(nbformat.read(path, 4), cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
