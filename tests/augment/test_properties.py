"""Properties of every exported augmentation, on every input type."""

import copy
import inspect
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_pcaug as pcaug
from lightning_pcaug.augment.base import Augmentation
from tests.augment.helpers import assert_clouds_close, get_cloud_index, make_packed, make_rng
from tests.structures import pyg

SMALL_GENERATOR = {"widths": (4, 4, 4), "displacement_widths": (4, 4), "drop": 0}
ARGUMENTS = {
    "Compose": {"transforms": [pcaug.RotateUp(), pcaug.Shift(), pcaug.PointDropout()]},
    "OrderPreserving": {"function": torch.tanh},
    "FrozenGenerator": {"generator": pcaug.Jitter()},
    "PointAugmentGenerator": SMALL_GENERATOR,
    "EdgeConvGenerator": SMALL_GENERATOR,
    "AdaptPointGenerator": {"width": 4, "k": 2, "mask": False},
    "GridSample": {"grid_size": 1.0, "return_grid_coord": True},
    "SphereCrop": {"max_points": 16},
    "BoxCrop": {"low": [-1, -1, -1], "high": [1e7, 1e7, 1e7]},
    "BlockCrop": {"size": 2.0},
    "RandomFlip": {"p": 0.5},
    "RandomGrayscale": {"p": 0.5},
    "AttributeDropout": {"p": 0.5},
    "PolarMix": {"classes": [1]},
    "RandomApply": {"transforms": [pcaug.RotateUp(), pcaug.RandomDropout()], "p": 0.5},
    "RandomChoice": {"transforms": [pcaug.RandomRotation(), pcaug.RandomDropout()]},
}
BASES = {"Transform", "CoordinateTransform", "AffineTransform", "SelectionTransform", "Mixer"}
BASES |= {"Generator", "SamplingGenerator"}
CLASSES = {
    name: value
    for name in [*pcaug.augment.__all__, *pcaug.models.__all__, "FrozenGenerator"]
    if inspect.isclass(value := getattr(pcaug, name)) and issubclass(value, Augmentation)
    if name not in BASES
}
NAMES = [*CLASSES, *pcaug.CORRUPTIONS]
# These call a network or a function of dense batches.
DENSE_ONLY = {name for name in CLASSES if name.endswith("Generator")} | {"OrderPreserving"}
DENSE_ONLY |= {"Occlusion"}
# These draw no parameters. A new generator is the identity.
DETERMINISTIC = {"OrderPreserving", "PointAugmentGenerator", "EdgeConvGenerator"}
DETERMINISTIC |= {"BoxCrop", "Centre", "NormaliseColour"}
SIZES = [40, 0, 1, 25, 2, 0]


@cache
def build_augmentation(name):
    """Return a function of `(data, rng)` that applies the augmentation to every cloud."""
    if name in pcaug.CORRUPTIONS:
        return lambda data, rng: pcaug.corrupt(data, name, 3, rng)
    cls, arguments = CLASSES[name], ARGUMENTS.get(name, {})
    if "p" in inspect.signature(cls).parameters:
        arguments = {"p": 1.0, **arguments}
    return pcaug.Compose([cls(**arguments).eval()], up_axis="z")


def apply(name, data, seed=0):
    with torch.no_grad():
        return build_augmentation(name)(data, make_rng(seed))


def is_mixer(name):
    return name in CLASSES and CLASSES[name].mixes_clouds


def filter_names(predicate):
    return [name for name in NAMES if predicate(name)]


@pytest.mark.parametrize("sizes", [SIZES, [0, 2], [1, 1], [0, 0], [1]], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_fields_stay_aligned_and_the_input_is_unmodified(name, sizes, device):
    clouds = make_packed(sizes)
    points = torch.cat([clouds.points, clouds.per_point["row"][:, None]], 1)
    clouds = clouds.with_points(points) if name != "OrderPreserving" else clouds
    original = copy.deepcopy(clouds)
    augment = build_augmentation(name)
    augment = copy.deepcopy(augment).to(device) if name in CLASSES else augment
    on_device, state = clouds.to(device), torch.get_rng_state()
    result = augment(on_device, make_rng()).to("cpu")

    assert_clouds_close(on_device.to("cpu"), original, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert result.points.isfinite().all()
    rows = result.per_point["row"]
    for field in "unknown", "segment":
        assert torch.equal(result.per_point[field], clouds.per_point[field][rows])
    if name not in ("PointMixup", "SageMix", "OrderPreserving"):
        assert torch.equal(result.points[:, 3].long(), rows)
    assert torch.allclose(result.per_point["normal"].norm(dim=1), torch.ones(()), atol=1e-4)
    if not is_mixer(name):
        assert torch.equal(get_cloud_index(result), get_cloud_index(clouds)[rows])


@pytest.mark.parametrize("name", filter_names(lambda name: not is_mixer(name)))
def test_no_cloud_affects_another(name):
    clouds = make_packed([30, 20, 25])
    changed = clouds.points.clone()
    changed[-25:] = 100 + 7 * changed[-25:].flip(0)
    first_two = torch.tensor([0, 1])
    expected = apply(name, clouds).select_clouds(first_two)
    assert_clouds_close(apply(name, clouds.with_points(changed)).select_clouds(first_two), expected)


@pytest.mark.parametrize("name", filter_names(lambda x: not is_mixer(x) and x not in DETERMINISTIC))
def test_each_cloud_has_its_own_parameters(name):
    results = apply(name, pcaug.concatenate_clouds([make_packed([30])] * 12)).unbind()
    outcomes = {
        (str(x.points.tolist()), *(str(values.tolist()) for values in x.per_point.values()))
        for x in results
    }
    assert len(outcomes) > 1


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", filter_names(lambda name: name not in DENSE_ONLY))
def test_the_operator_count_does_not_grow_with_the_batch(name):
    counts = []
    for batch_size in 12, 48:
        clouds = make_packed(range(10, 10 + batch_size))
        build_augmentation(name)
        with OperatorCounter() as counter:
            apply(name, clouds)
        counts.append(counter.count)
    assert counts[1] <= counts[0]


def convert_to_pointcept(clouds, convert=lambda tensor: tensor):
    entries = {"coord": clouds.points, **clouds.per_point, "offset": clouds.offsets[1:].int()}
    return {key: convert(values) for key, values in entries.items()}


def convert_to_pyg(clouds):
    samples = [pyg.Data(pos=cloud.points, **cloud.per_point) for cloud in clouds.unbind()]
    return pyg.Batch.from_data_list(samples)


def assert_record_equals(record, expected):
    assert type(record) is type(expected)
    assert set(record.keys()) - {"index_valid_keys"} == set(expected.keys())
    for key in expected.keys():  # noqa: SIM118
        assert type(record[key]) is type(expected[key])
        torch.testing.assert_close(record[key], expected[key], atol=0, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_every_record_type_gives_the_result_of_clouds(name):
    clouds = make_packed(SIZES)
    expected = apply(name, clouds)
    to_numpy = partial(convert_to_pointcept, convert=torch.Tensor.numpy)
    for convert in convert_to_pointcept, to_numpy, convert_to_pyg:
        record = convert(clouds)
        assert_record_equals(apply(name, record), convert(expected))
        assert_record_equals(record, convert(make_packed(SIZES)))


@pytest.mark.parametrize("size", [0, 1, 30])
@pytest.mark.parametrize("name", filter_names(lambda name: not is_mixer(name)))
def test_every_sample_type_gives_the_result_of_clouds(name, size):
    clouds = make_packed([size])
    expected = apply(name, clouds)

    def convert_to_dict(cloud):
        return {key: x.numpy() for key, x in {"coord": cloud.points, **cloud.per_point}.items()}

    for convert in convert_to_dict, lambda cloud: pyg.Data(pos=cloud.points, **cloud.per_point):
        assert_record_equals(apply(name, convert(clouds)), convert(expected))


# An array cannot hold the saliency or the labels that these two need.
@pytest.mark.parametrize("name", filter_names(lambda name: name not in ("SageMix", "PolarMix")))
def test_every_array_type_gives_the_result_of_clouds(name, monkeypatch):
    channels = ["x", "y", "z", "red", "green", "blue", "intensity"]
    if name in CLASSES:
        monkeypatch.setattr(build_augmentation(name), "channels", channels)
    else:  # `corrupt` has no attribute for the channel names.
        channels = channels[:3]
    points = torch.rand(60, len(channels))
    offsets = torch.tensor([0, 20, 20, 21, 60])
    expected = apply(name, pcaug.Clouds(points, channels, offsets=offsets))
    jagged = apply(name, torch.nested.nested_tensor_from_jagged(points, offsets))
    assert torch.equal(jagged.values(), expected.points)
    assert torch.equal(jagged.offsets(), expected.offsets)

    dense = points.view(2, 30, len(channels))
    expected = apply(name, pcaug.Clouds(dense, channels))
    if len(expected.num_points_per_cloud.unique()) > 1:
        with pytest.raises(ValueError, match="keep them packed"):
            apply(name, dense)
    else:
        assert torch.equal(apply(name, dense), expected.to_dense().points)
        assert np.array_equal(apply(name, dense.numpy()), expected.to_dense().points.numpy())

    if not is_mixer(name):
        expected = apply(name, pcaug.Clouds(points, channels, offsets=[0, 60])).points
        assert torch.equal(apply(name, points), expected)
        assert np.array_equal(apply(name, points.numpy()), expected.numpy())


# Jitter draws from a faster sequence of random numbers for packed batches.
@pytest.mark.parametrize("name", filter_names(lambda x: x not in ("Jitter", "FrozenGenerator")))
def test_dense_and_packed_batches_agree(name):
    packed = make_packed([30] * 4)
    result = apply(name, packed.to_dense()).to_packed()
    assert_clouds_close(apply(name, packed), result, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", filter_names(lambda name: name not in DENSE_ONLY))
def test_survey_coordinates_keep_their_precision(name):
    clouds = make_packed([30, 20], dtype=torch.float64)
    origin = torch.tensor([700_000, 6_000_000, 100], dtype=torch.float64)
    result = apply(name, clouds.with_points(clouds.points + origin)).points
    assert result.dtype == torch.float64
    # Float32 would round a northing to a multiple of 0.5.
    assert (result[:, 1] % 0.5 != 0).all()


@pytest.mark.parametrize("step", [pcaug.RotateUp(), pcaug.SmallRotation(), pcaug.Shift()], ids=repr)
def test_rigid_transforms_preserve_distances_at_survey_coordinates(step):
    clouds = make_packed([30], dtype=torch.float64)
    result = pcaug.Compose([step, step])(clouds.with_points(clouds.points + 6e6)).points
    torch.testing.assert_close(torch.pdist(result), torch.pdist(clouds.points), atol=1e-8, rtol=0)
