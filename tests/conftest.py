import functools
import gc
import os

import pytest
import torch
from lightning.fabric.utilities import registry
from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import BatchSampler, DataLoader

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_META="true")


def pytest_collection_finish():
    # Otherwise each full garbage collection traverses every imported module and collected test.
    gc.freeze()
    gc.set_threshold(20_000)
    # Otherwise each Trainer reads the metadata of every installed package.
    registry.entry_points = functools.cache(registry.entry_points)


def pytest_sessionfinish():
    gc.unfreeze()  # Extension modules report frozen objects as leaks at exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def _use_temporary_cache(tmp_path_factory):
    os.environ["PCAUG_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _reset_global_state(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def _restore_loader_classes():
    """Undo Lightning's patches, which it leaves in place if a dataloader hook raises."""
    names = "__init__", "__setattr__", "__delattr__"
    bases = DataLoader, BatchSampler
    classes = [cls for base in bases for cls in {base, *get_all_subclasses(base)}]
    methods = {(cls, name): getattr(cls, name) for cls in classes for name in names}
    yield
    for (cls, name), method in methods.items():
        if getattr(cls, name) is not method:
            setattr(cls, name, method)
        if f"__old{name}" in vars(cls):
            delattr(cls, f"__old{name}")


@pytest.fixture(autouse=True)
def _stop_wandb_service():
    """A later test's subprocess would connect to the service, which has this test's directory."""
    yield
    if "WANDB_SERVICE" in os.environ:
        import wandb

        wandb.teardown()
        os.environ.pop("WANDB_SERVICE", None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)
