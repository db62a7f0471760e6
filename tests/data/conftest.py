import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache directory, no run seed, and no address to download from."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PCAUG_CACHE_DIR", str(directory))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    monkeypatch.setattr("lightning_pcaug.data.datasets.modelnet.HDF5_URLS", ())
    return directory
