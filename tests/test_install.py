"""Which nvcc a build takes, on machines made of stand-in programs. Nothing is compiled."""

import importlib
import os
import platform
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest

ROOT = Path(__file__).parents[1]
TOO_NEW = "unsupported GNU version! gcc versions later than 15 are not supported"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")


def write_program(path, script=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def write_nvcc_requiring(path, argument):
    return write_program(
        path, f'case "$*" in *{argument}*) ;; *) echo "{TOO_NEW}" >&2; exit 1;; esac'
    )


def install_from_pypi(site, script=""):
    record = site / "nvidia_cuda_nvcc-13.5.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: nvidia-cuda-nvcc\n")
    (record / "RECORD").write_text("nvidia/cu13/bin/nvcc,,\n")
    return write_program(site / "nvidia/cu13/bin/nvcc", script)


@pytest.fixture
def backend(tmp_path, monkeypatch):
    """The project's build backend on a bare Linux machine, with a mock for scikit-build-core."""
    system = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]
    core = Mock(__all__=[])
    core.get_requires_for_build_wheel.return_value = ["ninja"]
    core.get_requires_for_build_editable.return_value = ["ninja"]
    monkeypatch.setitem(sys.modules, "scikit_build_core", Mock(build=core))
    monkeypatch.setitem(sys.modules, "scikit_build_core.build", core)
    monkeypatch.syspath_prepend(ROOT / system["backend-path"][0])
    module = importlib.import_module(system["build-backend"])
    monkeypatch.setattr(module.cuda_compiler, "USUAL_TOOLKIT", str(tmp_path / "usual"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path / "bin")})
    yield module
    del sys.modules[module.__name__]


def requires_nvcc_download(backend, settings=None):
    first, *rest = backend.get_requires_for_build_wheel(settings)
    assert [first, *rest] == backend.get_requires_for_build_editable(settings)
    assert first == "ninja"
    return any("nvcc" in requirement for requirement in rest)


def build_and_get_nvcc(backend, settings=None):
    """The nvcc that CMake is given, or None if it is told to leave CUDA out."""
    backend.build_wheel("dist", settings)
    passed = backend.build.build_wheel.call_args.args[1]
    return None if passed.get("cmake.define.PCAUG_CUDA") == "OFF" else os.environ["CUDACXX"]


def test_a_machine_without_nvcc_fetches_and_uses_it(backend, tmp_path):
    assert requires_nvcc_download(backend)
    fetched = install_from_pypi(tmp_path / "site")
    assert build_and_get_nvcc(backend) == fetched


def test_an_editable_install_uses_it_too(backend, tmp_path):
    fetched = install_from_pypi(tmp_path / "site")
    backend.build_editable("dist")
    backend.build.build_editable.assert_called_once_with("dist", {}, None)
    assert os.environ["CUDACXX"] == fetched


@pytest.mark.parametrize("place", ["PATH", "usual", "CUDA_HOME", "CUDA_PATH", "CUDACXX", "define"])
def test_the_users_nvcc_is_preferred_and_nothing_is_fetched(backend, tmp_path, place):
    install_from_pypi(tmp_path / "site")
    root = tmp_path / {"PATH": "", "usual": "usual"}.get(place, "my toolkit")
    own = write_program(root / "bin/nvcc")
    if place.startswith("CUDA"):
        os.environ[place] = own if place == "CUDACXX" else str(root)
    settings = {"cmake.define.CMAKE_CUDA_COMPILER": own} if place == "define" else None
    assert not requires_nvcc_download(backend, settings)
    assert build_and_get_nvcc(backend, settings) == own


def test_fetch_passes_over_the_users_nvcc(backend, tmp_path):
    write_program(tmp_path / "bin/nvcc")
    os.environ["PCAUG_CUDA"] = "FETCH"
    assert requires_nvcc_download(backend)
    with pytest.raises(SystemExit, match="only in an isolated build"):
        build_and_get_nvcc(backend)
    fetched = install_from_pypi(tmp_path / "site")
    assert build_and_get_nvcc(backend) == fetched


@pytest.mark.parametrize("value", ["OFF", "off", "0", "false"])
@pytest.mark.parametrize("as_define", [False, True])
def test_opting_out_fetches_nothing_and_runs_no_nvcc(backend, tmp_path, value, as_define):
    settings = {"cmake.define.PCAUG_CUDA": value} if as_define else None
    os.environ["PCAUG_CUDA"] = "ON" if as_define else value
    assert not requires_nvcc_download(backend, settings)
    write_program(tmp_path / "bin/nvcc", "exit 1")
    assert build_and_get_nvcc(backend, settings) is None


def test_a_mistyped_choice_is_refused(backend):
    os.environ["PCAUG_CUDA"] = "OF"
    with pytest.raises(SystemExit, match="ON, OFF or FETCH, not 'OF'"):
        requires_nvcc_download(backend)


@pytest.mark.parametrize(
    ("system", "machine", "libc"),
    [("darwin", "x86_64", ""), ("linux", "ppc64le", "glibc"), ("linux", "x86_64", "musl")],
)
def test_other_platforms_build_for_the_cpu(backend, monkeypatch, capsys, system, machine, libc):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "libc_ver", lambda: (libc, ""))
    assert not requires_nvcc_download(backend)
    assert build_and_get_nvcc(backend) is None
    assert "CUDA kernels are left out" in capsys.readouterr().err


@pytest.mark.parametrize("fetched", [False, True])
def test_a_failing_nvcc_stops_the_build_with_its_own_words(backend, tmp_path, fetched):
    script = f'echo "{TOO_NEW}" >&2; exit 1'
    site, own = tmp_path / "site", tmp_path / "bin/nvcc"
    nvcc = install_from_pypi(site, script) if fetched else write_program(own, script)
    with pytest.raises(SystemExit) as stop:
        build_and_get_nvcc(backend)
    assert all(part in str(stop.value) for part in (nvcc, TOO_NEW, "CUDAHOSTCXX", "PCAUG_CUDA=OFF"))
    backend.build.build_wheel.assert_not_called()


def test_a_named_nvcc_that_is_missing_stops_the_build(backend, tmp_path):
    os.environ["CUDACXX"] = str(tmp_path / "gone/nvcc")
    with pytest.raises(SystemExit, match=r"No such file.*gone/nvcc"):
        build_and_get_nvcc(backend)


def test_a_later_failure_gets_the_remedies_too(backend, tmp_path, capsys):
    write_program(tmp_path / "bin/nvcc")
    backend.build.build_wheel.side_effect = SystemExit(1)
    with pytest.raises(SystemExit):
        build_and_get_nvcc(backend)
    assert "PCAUG_CUDA=OFF" in capsys.readouterr().err


def test_the_newest_gcc_that_nvcc_accepts_stands_in_for_one_too_new(backend, tmp_path):
    write_nvcc_requiring(tmp_path / "bin/nvcc", "g++-[91][\\ 4]")
    compilers = {version: write_program(tmp_path / f"bin/g++-{version}") for version in (9, 14, 17)}
    build_and_get_nvcc(backend)
    assert os.environ["CUDAHOSTCXX"] == compilers[14]


def test_a_named_host_compiler_is_never_replaced(backend, tmp_path):
    write_nvcc_requiring(tmp_path / "bin/nvcc", "g++-14")
    write_program(tmp_path / "bin/g++-14")
    os.environ["CUDAHOSTCXX"] = write_program(tmp_path / "bin/g++-17")
    with pytest.raises(SystemExit, match=TOO_NEW):
        build_and_get_nvcc(backend)


@pytest.mark.parametrize("variable", ["CUDAFLAGS", "CUDACXX"])
def test_the_users_flags_reach_the_trial(backend, tmp_path, variable):
    flag = "-allow-unsupported-compiler"
    nvcc = write_nvcc_requiring(tmp_path / "bin/nvcc", flag)
    os.environ[variable] = flag if variable == "CUDAFLAGS" else f"{nvcc} {flag}"
    assert build_and_get_nvcc(backend).startswith(nvcc)
