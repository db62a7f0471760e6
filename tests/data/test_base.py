import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, DistributedSampler, Subset

from lightning_pcaug.data import (
    FolderDataModule,
    ModelNet40DataModule,
    PointCloudDataModule,
    Shapes,
    SyntheticShapesDataModule,
)
from tests.data.samples import concatenate_batches


class NumberedDataModule(PointCloudDataModule):
    """Every coordinate of a shape is its number. One shape in four is of class 1."""

    def __init__(self, train=40, test=7, **kwargs):
        super().__init__(**kwargs)
        self.train, self.test = train, test

    def load_shapes(self):
        numbers = np.arange(self.train + self.test)
        points = np.tile(numbers[:, None, None], (1, 2, 3)).astype(np.float32)
        return Shapes(points, (numbers % 4 == 0).astype(np.int64), numbers >= self.train)


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen, self.validated = {}, 0

    def training_step(self, batch):
        self.seen.setdefault(self.current_epoch, []).extend(get_shape_numbers([batch]))
        return self.weight**2

    def validation_step(self, batch):
        self.validated += len(batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def get_shape_numbers(loader):
    return concatenate_batches(loader)[0][:, 0, 0].int().tolist()


def build_trainer(epochs):
    disabled_features = [
        "logger",
        "enable_checkpointing",
        "enable_progress_bar",
        "enable_model_summary",
    ]
    return Trainer(accelerator="cpu", max_epochs=epochs, **dict.fromkeys(disabled_features, False))


def attach_rank(datamodule, rank, world_size, device="cpu"):
    progress = SimpleNamespace(current=SimpleNamespace(processed=0))
    datamodule.trainer = SimpleNamespace(
        global_rank=rank,
        state=SimpleNamespace(stopped=False),
        world_size=world_size,
        fit_loop=SimpleNamespace(epoch_progress=progress),
        strategy=SimpleNamespace(root_device=torch.device(device)),
    )
    return datamodule


def test_validation_is_a_seeded_stratified_part_of_training():
    data = NumberedDataModule(batch_size=4, val_fraction=0.2)
    validation = get_shape_numbers(data.val_dataloader())
    assert concatenate_batches(data.val_dataloader())[1].bincount().tolist() == [6, 2]
    assert sorted(validation + get_shape_numbers(data.train_dataloader())) == list(range(40))
    assert get_shape_numbers(data.test_dataloader()) == list(range(40, 47))
    assert validation == get_shape_numbers(NumberedDataModule(val_fraction=0.2).val_dataloader())
    assert validation != get_shape_numbers(
        NumberedDataModule(val_fraction=0.2, seed=1).val_dataloader()
    )


def test_no_validation_trains_on_everything():
    model, data = Recorder(), NumberedDataModule(batch_size=4, val_fraction=0)
    build_trainer(1).fit(model, data)
    assert sorted(model.seen[0]) == list(range(40))
    assert model.validated == 0
    with pytest.raises(ValueError, match="val_fraction is 0"):
        build_trainer(1).validate(model, data)


@pytest.mark.parametrize(("train", "sizes"), [(17, [8, 8]), (5, [5])])
def test_training_has_no_short_last_batch(train, sizes):
    loader = NumberedDataModule(train, batch_size=8, val_fraction=0).train_dataloader()
    assert [len(labels) for _, labels in loader] == sizes


def test_splits_too_small_to_use_are_refused():
    with pytest.raises(ValueError, match="training split has 1 shape"):
        NumberedDataModule(train=1).train_dataloader()
    with pytest.raises(ValueError, match="test split has 1 shape"):
        attach_rank(NumberedDataModule(test=1), 0, 2).test_dataloader()


def test_order_follows_the_run_seed_and_the_epoch(monkeypatch):
    def get_order(epoch=0, **settings):
        loader = NumberedDataModule(batch_size=4, val_fraction=0, **settings).train_dataloader()
        loader.sampler.set_epoch(epoch)
        return get_shape_numbers(loader)

    assert get_order() == get_order()
    assert len({tuple(get_order(epoch, seed=seed)) for epoch in (0, 1) for seed in (0, 1)}) == 4
    with_seed_five = get_order(seed=5)
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert get_order() == with_seed_five


def test_loading_leaves_the_global_generator_and_the_stored_points_alone():
    data, before = NumberedDataModule(), torch.get_rng_state()
    for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader()):
        for points, _ in loader:
            points.zero_()
    assert torch.equal(torch.get_rng_state(), before)
    assert get_shape_numbers(data.test_dataloader()) == list(range(40, 47))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_resuming_continues_the_order(tmp_path, num_workers):
    whole, resumed = Recorder(), Recorder()
    build_trainer(3).fit(whole, NumberedDataModule(batch_size=4))
    first = build_trainer(1)
    first.fit(Recorder(), NumberedDataModule(batch_size=4))
    first.save_checkpoint(tmp_path / "last.ckpt")
    data = NumberedDataModule(batch_size=4, num_workers=num_workers)
    build_trainer(3).fit(resumed, data, ckpt_path=tmp_path / "last.ckpt")
    assert resumed.seen == {1: whole.seen[1], 2: whole.seen[2]}
    assert whole.seen[1] != whole.seen[2]


def test_ranks_partition_the_shapes():
    ranks = [
        attach_rank(NumberedDataModule(batch_size=1, val_fraction=0), rank, 3) for rank in range(3)
    ]
    shards = [get_shape_numbers(data.train_dataloader()) for data in ranks]
    assert [len(shard) for shard in shards] == [13, 13, 13]
    assert len(set().union(*shards)) == 39
    loaders = [data.test_dataloader() for data in ranks]
    assert sorted(n for loader in loaders for n in get_shape_numbers(loader)) == list(range(40, 47))
    assert [len(loader) for loader in loaders] == [3, 2, 2]
    # Lightning would replace any other sampler with one that pads.
    assert isinstance(loaders[0].sampler, DistributedSampler)


@pytest.mark.parametrize(
    ("free", "workers", "stays"), [(4000, 0, True), (3800, 0, False), (4000, 1, False)]
)
def test_points_stay_on_a_gpu_with_free_memory_and_are_pinned_otherwise(
    monkeypatch, free, workers, stays
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 10**9))
    data = NumberedDataModule(val_fraction=0, num_workers=workers)  # 960 bytes of points
    loader = attach_rank(data, 0, 1, "cuda").train_dataloader()
    assert (loader.device.type == "cuda", loader.pin_memory) == (stays, not stays)
    assert not attach_rank(data, 0, 1, "cpu").train_dataloader().pin_memory


def test_batches_are_gathered_on_the_device_without_waiting_for_it(device):
    loader = attach_rank(NumberedDataModule(batch_size=4), 0, 1, device).train_dataloader()
    loader.sampler.set_epoch(0)
    next(iter(loader))
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        points, labels = concatenate_batches(loader)
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    expected_points, expected_labels = concatenate_batches(
        NumberedDataModule(batch_size=4).train_dataloader()
    )
    assert points.device.type == labels.device.type == device.type
    assert torch.equal(points.cpu(), expected_points)
    assert torch.equal(labels.cpu(), expected_labels)
    assert loader.dataset[0][0].is_cpu


def test_a_split_is_an_ordinary_dataset():
    dataset = NumberedDataModule().test_dataloader().dataset
    assert get_shape_numbers(DataLoader(dataset, 4)) == list(range(40, 47))
    assert get_shape_numbers(DataLoader(Subset(dataset, [5, 1, -1]), 2)) == [45, 41, 46]
    assert get_shape_numbers(DataLoader(dataset + dataset, 4)) == 2 * list(range(40, 47))
    for points, _ in dataset:
        points.zero_()
    assert dataset[0][0].unique().tolist() == [40]


def test_a_loader_supports_prediction():
    model = Recorder()
    model.predict_step = lambda batch: batch
    batches = build_trainer(1).predict(model, NumberedDataModule(batch_size=4).test_dataloader())
    assert get_shape_numbers(batches) == list(range(40, 47))


def test_channels_are_named_before_any_shape_is_read():
    assert NumberedDataModule().channels == ("x", "y", "z")
    assert NumberedDataModule(normals=True).channels == ("x", "y", "z", "nx", "ny", "nz")


def test_splits_share_one_tensor():
    data = NumberedDataModule()
    loaders = data.train_dataloader(), data.test_dataloader()
    assert len({loader.dataset.points.data_ptr() for loader in loaders}) == 1


@pytest.mark.parametrize("kind", [FolderDataModule, ModelNet40DataModule])
def test_settings_load_under_weights_only(tmp_path, kind):
    data, stream = kind(tmp_path, num_points=64), io.BytesIO()
    torch.save([dict(data.hparams), data.preprocessing], stream)
    stream.seek(0)
    hparams, preprocessing = torch.load(stream, weights_only=True)
    assert hparams["root"] == str(tmp_path)
    assert kind(**hparams).preprocessing == preprocessing
    assert preprocessing["num_points"] == 64


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (FolderDataModule, ["--data.root=shapes", "--data.up=z"]),
        (ModelNet40DataModule, ["--data.root=shapes"]),
        (SyntheticShapesDataModule, ["--data.train_per_class=2"]),
    ],
)
def test_common_settings_parse_on_the_command_line(kind, own):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "data")
    parsed = parser.parse_args([*own, "--data.batch_size=3", "--data.num_points=9"])
    data = kind(**parsed.data)
    assert (data.batch_size, data.preprocessing["num_points"]) == (3, 9)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 0),
        ("num_points", 1),
        ("num_points", 10**9),
        ("val_fraction", 1),
        ("num_workers", -1),
        ("seed", -1),
        ("train_fraction", 0),
        ("pool_points", 5),
        ("sampling", "even"),
        ("balance", "yes"),
        ("split_by", "name"),
        ("classes", "chair"),
        ("classes", ["a", "a"]),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        NumberedDataModule(**{name: value})
