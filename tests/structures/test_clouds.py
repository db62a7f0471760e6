import pytest
import torch
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import lightning_pcaug as pcaug
from tests.augment.helpers import assert_clouds_close, make_packed
from tests.graphs import EmulatedGraph
from tests.parts import build_trainer


def make_sample(size, index):
    per_cloud = {"label": torch.tensor([index]), "name": [f"cloud {index}"]}
    return pcaug.Clouds(torch.rand(1, size, 3), None, per_cloud, {"parts": torch.ones(1, size)})


@pytest.mark.parametrize(("sizes", "shape"), [([5, 5], (2, 5, 3)), ([5, 7], (12, 3))])
def test_a_loader_collates_clouds(sizes, shape):
    (batch,) = DataLoader([make_sample(size, index) for index, size in enumerate(sizes)], 2)
    assert batch.points.shape == shape
    assert batch.num_points_per_cloud.tolist() == sizes
    assert batch.per_cloud["label"].tolist() == [0, 1]
    assert batch.per_cloud["name"] == ["cloud 0", "cloud 1"]


def test_lightning_transfers_and_converts_every_tensor():
    clouds = pcaug.PointCutMix()(make_packed([5, 7]), torch.arange(2)).clouds
    moved = move_data_to_device(clouds, torch.device("meta"))
    tensors = [moved.points, moved.offsets, *moved.per_point.values(), *moved.per_cloud["label"]]
    assert all(tensor.is_meta for tensor in tensors)
    for converted in DoublePrecision().convert_input(clouds), clouds.to(torch.float64):
        assert converted.points.dtype == converted.per_point["normal"].dtype == torch.float64
        assert converted.per_point["row"].dtype == converted.offsets.dtype == torch.int64
    assert clouds.points.dtype == torch.float32


def test_a_captured_step_trains_on_each_batch_of_clouds(monkeypatch):
    replays, replay = [], EmulatedGraph.replay
    monkeypatch.setattr(EmulatedGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    monkeypatch.setattr("lightning_pcaug.callbacks.cuda_graph.steps.CudaGraph", EmulatedGraph)
    monkeypatch.setattr("lightning_pcaug.modes.can_read_without_sync", lambda _: False)
    samples = [make_sample(20, index % 3).replace(per_point={}) for index in range(32)]
    weights = []
    for capture in False, True:
        torch.manual_seed(0)
        network = torch.nn.Sequential(pcaug.PooledPointwise(3, 8), torch.nn.Linear(8, 3))
        transforms = [pcaug.RotateUp(), pcaug.PointMixup()]
        module = pcaug.CutMixModule(network, transforms=transforms, capture=capture)
        build_trainer().fit(module, DataLoader(samples, batch_size=4))
        weights.append(network[1].weight)
    assert replays
    torch.testing.assert_close(*weights)


def test_a_loader_pins_every_tensor(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor) or tensor)
    assert isinstance(pin_memory(make_sample(5, 0).to_packed()), pcaug.Clouds)
    assert len(pinned) == 4


@pytest.mark.parametrize("use_mask", [False, True])
def test_padding_is_never_mixed_in(use_mask):
    clouds = make_packed([5, 0, 20])
    padded, mask = pcaug.pad_packed(clouds, value=-99)
    packed = pcaug.pack_padded(padded, mask if use_mask else [5, 0, 20])
    assert_clouds_close(packed, clouds)
    assert pcaug.PointCutMix(p=1)(packed).points.min() > -99


def test_take_indexes_each_packed_cloud():
    clouds = make_packed([5, 7])
    assert clouds.take(torch.tensor([[4, 0], [0, 6]])).per_point["row"].tolist() == [4, 0, 5, 11]
    with pytest.raises(IndexError, match="out of range"):
        clouds.take(torch.tensor([[5], [0]]))


def test_attributes_are_found_in_channels_and_fields():
    points, strength = torch.rand(2, 20, 6), torch.rand(2, 20)
    clouds = pcaug.Clouds(
        points, [*"xyz", "Red", "Green", "Blue"], per_point={"strength": strength}
    )
    assert clouds.get_attribute("normal") is None
    for role in "colour", "intensity":
        clouds = clouds.with_attribute(role, 2 * clouds.get_attribute(role))
    assert torch.equal(clouds.points[..., 3:], 2 * points[..., 3:])
    assert torch.equal(clouds.per_point["strength"], 2 * strength)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offsets": [0, 8, 4, 10]}, "offsets must be sorted"),
        ({"offsets": [4, 10]}, "must start at 0"),
        ({"offsets": [0, 4, 9]}, "end at the point count, 10"),
        ({"offsets": [0.0, 10.0]}, "integers"),
        ({"offsets": None}, "pass offsets="),
        ({"points": torch.rand(2, 5, 3)}, r"with offsets, points must be floating-point \[T, C\]"),
        ({"per_point": {"parts": torch.zeros(9)}}, r"parts must be \[10, \.\.\.\], got \[9\]"),
        ({"per_cloud": {"label": torch.zeros(3)}}, r"label must be \[2, \.\.\.\], got \[3\]"),
        ({"per_cloud": {"name": ["a"]}}, "name must have 2 items"),
        ({"up_axis": "w"}, "up_axis must be"),
    ],
)
def test_invalid_clouds_are_an_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        pcaug.Clouds(**{"points": torch.rand(10, 3), "offsets": [0, 4, 10], **arguments})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_packed([5, 7]).to_dense(), "clouds of 5 to 7 points"),
        (lambda: pcaug.pack_padded(torch.rand(2, 5, 3), [5, 6]), "from 0 to 5"),
        (lambda: pcaug.pack_padded(torch.rand(2, 5, 3), torch.ones(2, 5)), "boolean mask"),
        (lambda: pcaug.concatenate_clouds([make_packed([5]), make_sample(5, 0)]), "concatenate"),
    ],
)
def test_invalid_conversions_are_an_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
