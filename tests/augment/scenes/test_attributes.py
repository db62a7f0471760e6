"""Colour and intensity transforms."""

import colorsys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import lightning_pcaug as pcaug
from tests.augment.scenes.helpers import apply_by_scene, fit_affine, make_scenes

LUMA = np.array([0.299, 0.587, 0.114])
CHANNELS = ["x", "y", "z", "intensity", "red", "green", "blue"]


def apply_to_colours(transform, device, min_points=4):
    pairs = apply_by_scene(transform, make_scenes(device), min_points)
    return [(before["color"], after["color"]) for before, after in pairs]


def test_auto_contrast(device):
    for before, after in apply_to_colours(pcaug.ChromaticAutoContrast(0.7, p=1), device, 1):
        stretched = (before - before.min(0)) / np.ptp(before, axis=0) if len(before) > 1 else before
        assert_allclose(after, 0.3 * before + 0.7 * stretched, atol=1e-5)


def test_translation_has_one_offset_per_cloud_and_channel(device):
    pairs = apply_to_colours(pcaug.ChromaticTranslation(0.2, p=1), device)
    shifts = np.array([after[0] - before[0] for before, after in pairs])
    assert len(np.unique(shifts.round(4))) == shifts.size
    assert 0.1 < np.abs(shifts).max() <= 0.2
    for (before, after), shift in zip(pairs, shifts, strict=True):
        assert_allclose(after, before + shift, atol=1e-6)


def test_noise_scales_with_max_value_and_is_clamped(device):
    data = {"coord": torch.rand(5000, 3), "color": torch.tensor([0.0, 128, 255]).repeat(5000, 1)}
    data = {name: values.to(device) for name, values in data.items()}
    colours = pcaug.ChromaticJitter(0.05, p=1, max_value=255)(data)["color"]
    assert float(colours[:, 1].std()) == pytest.approx(12.75, rel=0.05)
    assert (colours.min(), colours.max()) == (0, 255)


def test_brightness_contrast_and_saturation(device):
    for before, after in apply_to_colours(pcaug.RandomColourJitter(0.1, 0.2, 0.3, p=1), device):
        brightness = (after @ LUMA).mean() / (before @ LUMA).mean()
        contrast = (after @ LUMA).std() / (before @ LUMA).std() / brightness
        saturation = np.ptp(after[0]) / np.ptp(before[0]) / (brightness * contrast)
        assert (np.abs(np.array([brightness, contrast, saturation]) - 1) <= [0.1, 0.2, 0.3]).all()
        expected = before * brightness
        expected = contrast * expected + (1 - contrast) * (expected @ LUMA).mean()
        expected = saturation * expected + (1 - saturation) * (expected @ LUMA)[:, None]
        assert_allclose(after, expected, atol=1e-4)


def test_hue_and_saturation(device):
    for pair in apply_to_colours(pcaug.HueSaturationTranslation(0.2, 0.1), device):
        before, after = (np.array([colorsys.rgb_to_hsv(*rgb) for rgb in x.tolist()]) for x in pair)
        shifts = (after[:, 0] - before[:, 0] + 0.5) % 1 - 0.5
        assert 0 < abs(shifts[0]) <= 0.2
        assert_allclose(shifts, shifts[0], atol=1e-3)
        assert_allclose(after[:, 1:], before[:, 1:] * [after[0, 1] / before[0, 1], 1], atol=1e-4)


def test_grayscale(device):
    for before, after in apply_to_colours(pcaug.RandomGrayscale(p=1), device, 1):
        assert_allclose(after, np.tile(before @ LUMA, (3, 1)).T, atol=1e-6)


def test_intensity_gain_and_noise(device):
    for before, after in apply_by_scene(pcaug.IntensityJitter(2, 3), make_scenes(device), 4):
        gain, shift = fit_affine(before["strength"], after["strength"])
        assert 2 <= gain.item() <= 3
        assert abs(shift.item()) < 1e-5
    for before, after in apply_by_scene(pcaug.IntensityJitter(1, 1, 0.1), make_scenes(device), 4):
        assert (after["strength"] - before["strength"]).std() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize(
    ("attribute", "field"), [("colour", "color"), ("normal", "normal"), ("intensity", "strength")]
)
def test_attribute_dropout(device, attribute, field):
    transform = pcaug.AttributeDropout(attribute, 0.2, p=1)
    for before, after in apply_by_scene(transform, make_scenes(device)):
        is_kept = after[field].any(1)
        assert (~is_kept).sum() == len(is_kept) // 5
        assert_array_equal(after[field][is_kept], before[field][is_kept])


@pytest.mark.parametrize(
    "transform_class",
    [
        pcaug.ChromaticAutoContrast,
        pcaug.ChromaticTranslation,
        pcaug.ChromaticJitter,
        pcaug.RandomColourJitter,
        pcaug.HueSaturationTranslation,
        pcaug.RandomGrayscale,
        pcaug.IntensityJitter,
        pcaug.AttributeDropout,
    ],
)
def test_declared_channels_change_with_probability_p(device, transform_class):
    transform, points = transform_class(p=0.4), torch.rand(400, 8, 7, device=device)
    with pytest.raises(ValueError, match="undeclared channels"):
        transform(points)
    assert torch.equal(transform(points[..., :3]), points[..., :3])
    is_changed = (transform(pcaug.Clouds(points, CHANNELS)).points - points).abs().amax(1) > 1e-5
    expected = [3] if transform_class is pcaug.IntensityJitter else [4, 5, 6]
    assert is_changed.any(0).nonzero()[:, 0].tolist() == expected
    assert abs(float(is_changed.any(1).float().mean()) - 0.4) < 0.08


def test_byte_colours_are_rounded_and_normalised():
    data = {"coord": np.zeros((2, 3)), "color": np.array([[255, 0, 0], [0, 255, 0]], np.uint8)}
    grey = pcaug.RandomGrayscale(p=1)(data)["color"]
    assert (grey.dtype, grey[:, 0].tolist()) == (np.uint8, [76, 150])
    assert pcaug.NormaliseColour()(data)["color"].tolist() == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(("white", "max_value"), [(255, 1), (1, 255)])
def test_colours_on_another_scale_are_an_error(device, white, max_value):
    data = {"coord": torch.rand(9, 3, device=device), "color": white * torch.rand(9, 3).to(device)}
    with pytest.raises(ValueError, match="set max_value"):
        pcaug.ChromaticJitter(p=1, max_value=max_value)(data)
