import pytest

from tests import shim


@pytest.fixture(params=["cpu", *shim.GPUS])
def backend(request, monkeypatch):
    """A device, as the fixture of that name gives; or the CPU, with the shim for its kernels."""
    return shim.choose_device(request.param, monkeypatch)


@pytest.fixture(params=["shim with fast tf32", *shim.GPUS])
def tiles(request, monkeypatch):
    """A GPU, with each arithmetic that tiles use for float32."""
    return shim.choose_device(request.param, monkeypatch)


@pytest.fixture(params=shim.GPUS)
def gpu(request, monkeypatch):
    return shim.choose_device(request.param, monkeypatch)
