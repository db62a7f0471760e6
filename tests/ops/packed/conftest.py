import pytest
import torch

from lightning_pcaug.ops.packed import columns, elastic, geometry, grid, indexing, selection, values


@pytest.fixture(params=["cpu_kernel", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """The CPU with its kernels, the CPU with the implementation for other devices, or a GPU."""
    if request.param == "torch":
        for module in (columns, elastic, geometry, grid, indexing, selection, values):
            monkeypatch.setattr(module, "can_use_kernel", lambda *_: False)
    return torch.device("cuda" if request.param == "cuda" else "cpu")
