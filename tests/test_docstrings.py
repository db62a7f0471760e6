"""The public API's docstrings describe every argument, and their examples run as printed."""

import doctest
import importlib
import inspect
from pathlib import Path

import docstring_parser
import pytest

import lightning_pcaug as pcaug
from lightning_pcaug.augment.base import Augmentation

PACKAGE_DIRECTORY = Path(pcaug.__file__).parent
PUBLIC_CALLABLES = {
    name: getattr(pcaug, name) for name in pcaug.__all__ if callable(getattr(pcaug, name))
}
AUGMENTATION_NAMES = ["apply_jointly", "build_augmentation", "corrupt", "drop_salient_points"] + [
    name
    for name, value in PUBLIC_CALLABLES.items()
    if inspect.isclass(value) and issubclass(value, Augmentation)
]


def find_doctests():
    doctests = []
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        if ">>>" in path.read_text(encoding="utf-8"):
            parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            # Without the module's globals, an example must import what it uses.
            doctests += doctest.DocTestFinder().find(module, globs={"__name__": "__main__"})
    return [test for test in doctests if test.examples]


def get_argument_names(value):
    parameters = inspect.signature(value).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


@pytest.mark.parametrize("test", find_doctests(), ids=lambda test: test.name)
def test_example_prints_its_documented_output(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert result.failed == 0, "".join(report)


@pytest.mark.parametrize("name", AUGMENTATION_NAMES)
def test_augmentation_has_an_example_with_output(name):
    docstring = PUBLIC_CALLABLES[name].__doc__
    examples = doctest.DocTestParser().get_examples(docstring)
    assert "Examples:" in docstring
    assert any(f"pcaug.{name}" in example.source for example in examples)
    assert any(example.want for example in examples)


# `OutOfRangeError` has no signature, and `predict_files` has that of `stream_predictions`.
@pytest.mark.parametrize(
    "name", sorted(PUBLIC_CALLABLES.keys() - {"OutOfRangeError", "predict_files"})
)
def test_every_argument_is_described(name):
    value = PUBLIC_CALLABLES[name]
    docstring = docstring_parser.parse(value.__doc__ or "", docstring_parser.Style.GOOGLE)
    described = {item.arg_name.lstrip("*") for item in docstring.params if item.description}
    assert docstring.short_description
    assert get_argument_names(value) - described == set()
