import multiprocessing
import runpy
import threading
import time

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_pcaug.data import PointCloudDataModule, Shapes


class IndexedDataModule(PointCloudDataModule):
    """Each point's coordinates are its shape's index, its own index and 0."""

    class_names = ("common", "rare")

    def __init__(self, **settings):
        super().__init__(**{"num_points": 4, "batch_size": 8, "val_fraction": 0, **settings})

    def load_shapes(self):
        points = np.zeros((21, self.settings.kept_points, 3), np.float32)
        points[..., 0], points[..., 1] = np.indices(points.shape[:2])
        return Shapes(points, np.arange(21) // 16, np.zeros(21, bool))


class BatchRecorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.epochs = torch.nn.Parameter(torch.zeros(())), {}

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).append(batch[0].tolist())
        return self.weight**2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class LoaderWrapper:
    def __init__(self, loader):
        self._loader = loader

    def __iter__(self):
        return iter(self._loader)

    def __len__(self):
        return len(self._loader)


def list_points(loader):
    return [points.tolist() for points, _ in loader]


def build_trainer(max_epochs):
    return Trainer(
        accelerator="cpu",
        max_epochs=max_epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def list_set_epochs(epochs, **settings):
    loader, results = IndexedDataModule(**settings).train_dataloader(), []
    for epoch in epochs:
        loader.sampler.set_epoch(epoch)
        results.append(list_points(loader))
    return results


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("settings", [{}, {"pool_points": 9}, {"balance": "sampling"}])
def test_each_pass_is_the_next_epoch(settings, num_workers):
    expected = list_set_epochs(range(3), **settings)
    assert expected[0] != expected[1] != expected[2]
    loader = IndexedDataModule(num_workers=num_workers, **settings).train_dataloader()
    assert [list_points(loader) for _ in range(3)] == expected
    data = IndexedDataModule(num_workers=num_workers, **settings)
    assert [list_points(data.train_dataloader()) for _ in range(3)] == expected


@pytest.mark.parametrize("balance", [None, "sampling"])
def test_a_plain_loop_reaches_every_shape(balance):
    loader = IndexedDataModule(balance=balance).train_dataloader()
    batches = [points for _ in range(20) for points, _ in loader]
    assert torch.cat(batches)[:, 0, 0].unique().tolist() == list(range(21))


def test_a_set_epoch_holds_until_the_next_call():
    loader = IndexedDataModule().train_dataloader()
    loader.sampler.set_epoch(5)
    assert [list_points(loader), list_points(loader)] == list_set_epochs([5, 5])


def test_the_order_for_a_seed_is_the_released_one():
    loader = IndexedDataModule(seed=3).train_dataloader()
    assert [next(iter(loader))[0][:, 0, 0].tolist() for _ in range(2)] == [
        [17, 8, 9, 16, 3, 20, 15, 13],
        [11, 18, 9, 2, 7, 12, 5, 6],
    ]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_trainer_uses_its_own_epochs_also_after_resuming(tmp_path, is_wrapped):
    class DataModule(IndexedDataModule):
        def train_dataloader(self):
            loader = super().train_dataloader()
            return LoaderWrapper(loader) if is_wrapped else loader

    data = DataModule(pool_points=9, num_workers=2)
    module = BatchRecorder()
    trainer = build_trainer(2)
    list_points(data.train_dataloader())
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    build_trainer(4).fit(module, data, ckpt_path=tmp_path / "last.ckpt")
    assert list(module.epochs.values()) == list_set_epochs(range(4), pool_points=9)
    assert list_points(data.train_dataloader()) != list_points(data.train_dataloader())


def test_workers_are_threads_that_share_the_data_and_end_with_the_pass():
    def list_workers():
        return [each for each in threading.enumerate() if each.name.startswith("pcaug-loader")]

    loader = IndexedDataModule(num_workers=2).train_dataloader()
    children = multiprocessing.active_children()
    batches = iter(loader)
    next(batches)
    assert list_workers()
    assert set(multiprocessing.active_children()) <= set(children)
    assert not loader.dataset.points.is_shared()
    del batches
    deadline = time.monotonic() + 10
    while list_workers():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_workers_need_no_main_guard(tmp_path, capfd):
    (tmp_path / "script.py").write_text("""
from lightning_pcaug.data import SyntheticShapesDataModule

print("started")
data = SyntheticShapesDataModule(train_per_class=1, test_per_class=2, num_points=16, num_workers=2)
print(sum(len(labels) for _, labels in data.test_dataloader()))
""")
    runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
    assert capfd.readouterr().out.split() == ["started", "16"]
