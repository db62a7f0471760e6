"""`RandomApply`, `RandomChoice` and the presets."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import lightning_pcaug as pcaug
from lightning_pcaug.augment.scenes.presets import PRESET_DIRECTORY
from lightning_pcaug.serialization.instantiation import instantiate
from lightning_pcaug.serialization.specification import serialize
from tests.augment.scenes.helpers import SURVEY_ORIGIN, apply_by_scene, make_scenes, split_scenes

SCENE_PRESETS = ["indoor", "driving", "aerial"]
METHOD_PRESETS = sorted(
    path.stem
    for kind in ("transform", "mixer", "generator", "classifier")
    for path in (PRESET_DIRECTORY / kind).glob("*.yaml")
)


def make_rooms(device, **options):
    scenes = make_scenes(device, **options)
    return scenes.with_fields(color=scenes.per_point["color"] * 255)


@pytest.mark.parametrize("is_packed", [False, True])
def test_random_apply_draws_once_per_cloud_for_all_steps(device, is_packed):
    clouds = pcaug.Clouds(torch.ones(600, 2, 3, device=device))
    transform = pcaug.RandomApply([pcaug.Scale(2, 2), pcaug.Scale(3, 3)], p=0.25)
    result = transform(clouds.to_packed() if is_packed else clouds)
    assert result.is_packed == is_packed
    sums, counts = result.points.view(600, 6).sum(1).unique(return_counts=True)
    assert sums.tolist() == [6, 36]
    assert abs(counts[1] / 600 - 0.25) < 0.06


def test_nested_choices_can_be_serialized():
    choice = pcaug.RandomChoice([pcaug.Jitter(0.3), pcaug.RandomFlip()], [1.0, 2.0])
    transform = pcaug.RandomApply([choice], p=0.9)
    assert repr(instantiate(serialize(transform), nn.Module)) == repr(transform)


def test_random_apply_on_single_samples():
    transform = pcaug.RandomApply([pcaug.SphereCrop(2)], p=0.25)
    sizes = [len(transform(np.eye(3))) for _ in range(200)]
    assert abs(sizes.count(2) - 50) < 20


def test_random_choice_follows_its_weights_and_merges_unequal_sizes(device):
    alternatives = [
        pcaug.SphereCrop(2),
        pcaug.Scale(2, 2),
        pcaug.SphereCrop(1),
        pcaug.SphereCrop(3),
    ]
    scenes = make_scenes(device, [4] * 600)
    pairs = apply_by_scene(pcaug.RandomChoice(alternatives, [1, 3, 0, 1]), scenes)
    frequencies = np.bincount([len(after["row"]) for _, after in pairs]) / 600
    np.testing.assert_allclose(frequencies, [0, 0, 0.2, 0.2, 0.6], atol=0.06)
    for before, after in pairs:
        factor = 2 if len(after["row"]) == 4 else 1
        expected = factor * before["xyz"][np.isin(before["row"], after["row"])]
        np.testing.assert_array_equal(after["xyz"], expected)


def test_a_choice_of_mixers_keeps_labels_consistent_with_points():
    labels = torch.arange(12)
    sources = labels[:, None].expand(-1, 32)
    clouds = pcaug.Clouds(torch.rand(12, 32, 3), None, {"label": labels}, {"source": sources})
    alternatives = [pcaug.PointCutMix(), pcaug.Jitter(), pcaug.PointCutMix(mode="random")]
    result = pcaug.RandomChoice(alternatives)(clouds)
    expected = torch.nn.functional.one_hot(result.per_point["source"], 12).float().mean(1)
    torch.testing.assert_close(result.per_cloud["label"].soft(12), expected, rtol=0, atol=1e-5)
    assert torch.equal(result.per_cloud["label"].primary, labels)


@pytest.mark.parametrize(
    ("step", "message"),
    [(pcaug.Mix3D(p=1), "batch size"), (pcaug.GridSample(1, return_grid_coord=True), "grid_coord")],
)
def test_a_step_that_cannot_apply_to_some_clouds_only_is_an_error(step, message):
    with pytest.raises(ValueError, match=message):
        pcaug.RandomApply([step])(make_scenes())


@pytest.mark.parametrize("name", SCENE_PRESETS)
def test_scene_presets_are_reproducible_and_keep_fields_aligned(device, name):
    scenes, augmentation = make_rooms(device), pcaug.build_augmentation(name)
    original = scenes.map_tensors(torch.clone)
    rebuilt = instantiate(serialize(augmentation), nn.Module)
    first, second = (x(scenes, torch.Generator().manual_seed(1)) for x in (augmentation, rebuilt))
    assert torch.equal(first.points, second.points)
    assert first.points.dtype == torch.float32
    assert first.num_points_per_cloud.sign().tolist() == [1, 0, 1, 1, 1, 0]
    assert torch.equal(
        first.per_point["segment"], scenes.per_point["segment"][first.per_point["row"]]
    )
    np.testing.assert_allclose(first.per_point["normal"].norm(dim=1).cpu(), 1, atol=1e-5)
    assert ("grid_coord" in first.per_point) == (name != "aerial")
    assert torch.equal(scenes.points, original.points)
    assert all(map(torch.equal, scenes.per_point.values(), original.per_point.values()))


@pytest.mark.parametrize("name", SCENE_PRESETS)
def test_a_cloud_does_not_depend_on_the_others(name):
    scenes, augmentation = make_rooms("cpu"), pcaug.build_augmentation(name)
    changed = scenes.with_points(torch.cat([scenes.points[:400] * 0.3 + 1, scenes.points[400:]]))
    results = [augmentation(x, torch.Generator().manual_seed(1)) for x in (scenes, changed)]
    for first, second in list(zip(*map(split_scenes, results), strict=True))[1:]:
        assert all(np.array_equal(first[field], second[field]) for field in first)


@pytest.mark.parametrize("name", SCENE_PRESETS)
def test_a_batch_without_points(device, name):
    steps = [pcaug.LaserMix(), pcaug.PolarMix([1]), pcaug.Mix3D(1), pcaug.build_augmentation(name)]
    assert pcaug.Compose(steps)(make_rooms(device, counts=[0, 0])).offsets.tolist() == [0, 0]


def test_the_aerial_preset_keeps_survey_precision(device):
    scenes = make_scenes(device, origin=SURVEY_ORIGIN)
    local = scenes.with_points(scenes.points - scenes.points[0])
    augmentation = pcaug.build_augmentation("aerial")
    results = [augmentation(x, torch.Generator().manual_seed(1)).points for x in (scenes, local)]
    torch.testing.assert_close(*results, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", METHOD_PRESETS)
def test_method_presets(name):
    clouds = pcaug.Clouds(torch.rand(2, 128, 3))
    if name in ("cutmix-s", "sagemix"):
        clouds = clouds.with_fields(saliency=torch.rand(2, 128))
    assert pcaug.build_augmentation(name)(clouds).points.shape == (2, 128, 3)


def test_a_preset_applies_transforms_then_mixer_then_generator():
    def get_classes(name):
        return [type(step).__name__ for step in pcaug.build_augmentation(name).transforms]

    assert get_classes("wolfmix") == ["PointWOLF", "Scale", "Shift", "RSMix"]
    assert get_classes("robust") == ["PointCutMix", "Compose"]
    for name in ("outdoor", "wandb"):
        with pytest.raises(ValueError, match="indoor"):
            pcaug.build_augmentation(name)


def test_building_and_applying_presets_does_not_import_lightning():
    program = (
        "import sys, torch, lightning_pcaug as pcaug\n"
        "for name in ('indoor', 'robust', 'pointaugment'):\n"
        "    pcaug.build_augmentation(name)(pcaug.Clouds(torch.rand(2, 64, 3)))\n"
        "assert 'lightning' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
