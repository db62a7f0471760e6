"""The output of `pcaug info` and the fallback warning, on mocked machines."""

from unittest.mock import Mock

import pytest
import torch

from lightning_pcaug.cli import main
from lightning_pcaug.ops import native

BUILD = "CUDA 13.5.79 for 90"


def clear_caches():
    native.get_unsupported_reason.cache_clear()
    native.select_kernel_device.cache_clear()


@pytest.fixture
def mock_machine(monkeypatch):
    def configure(*gpus, has_cuda=True, hip=None, build=BUILD, kernel_error="", torch_error=None):
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: has_cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpus[device.index])
        monkeypatch.setattr(torch, "ones", Mock(side_effect=torch_error))
        monkeypatch.setattr(native.extension, "CUDA_BUILD", build)
        get_error = Mock(return_value=kernel_error)
        monkeypatch.setattr(native.extension, "cuda_obstacle", get_error, raising=False)
        clear_caches()

    yield configure
    clear_caches()


def run_info(capsys):
    main(["info"])
    return dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"kernel_error": "no kernel image"},
            ['"no kernel image"', BUILD, "driver", "pip install"],
        ),
        ({"build": ""}, ["without nvcc", "PCAUG_CUDA=FETCH pip install"]),
        ({"hip": "6.4"}, ["only for CPUs and NVIDIA GPUs"]),
    ],
)
def test_info_and_the_warning_give_cause_and_remedy(mock_machine, capsys, settings, expected):
    mock_machine("A40", **settings)
    with pytest.warns(UserWarning, match="on the CPU") as caught:
        assert native.select_kernel_device(torch.device("cuda", 0)).type == "cpu"
    for text in (str(caught[0].message), run_info(capsys)["cuda:0"]):
        assert all(fragment in text for fragment in expected), text


@pytest.mark.parametrize("gpus", [(), ("V100",)])
def test_info_quotes_the_error_of_torch(mock_machine, capsys, gpus):
    mock_machine(*gpus, torch_error=RuntimeError("driver too old\nDetails"))
    line = run_info(capsys)["cuda:0"]
    assert line.startswith('unused, because torch reports "driver too old"')
    assert "install a build of torch" in line


def test_info_reports_a_torch_without_cuda(mock_machine, capsys):
    mock_machine(has_cuda=False)
    assert "install a CUDA build" in run_info(capsys)["cuda"]


def test_working_gpus_get_no_remedy(mock_machine, capsys, recwarn):
    mock_machine("A40", "H100")
    report = run_info(capsys)
    assert (report["cuda:0"], report["cuda:1"]) == ("CUDA kernel on A40", "CUDA kernel on H100")
    assert native.select_kernel_device(torch.device("cuda", 1)) == torch.device("cuda", 1)
    assert not recwarn
