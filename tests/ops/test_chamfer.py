import pytest
import torch

from lightning_pcaug import Clouds, chamfer_distance, emd


def compute_reference(a, b, squared=False):
    distances = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist") ** (1 + squared)
    return distances.amin(-1).mean(-1) + distances.amin(-2).mean(-1)


def assert_values_and_gradients_close(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    weights = torch.rand_like(expected)
    gradients = [torch.autograd.grad(result, inputs, weights) for result in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [(1, 1), (40, 40), (17, 90), (1100, 600)], ids=str)
def test_dense_batches_equal_the_cdist_form(device, sizes, dtype, squared):
    a, b = (torch.randn(2, n, 5, dtype=dtype, device=device, requires_grad=True) for n in sizes)
    expected = compute_reference(a[..., :3], b[..., :3], squared)
    assert_values_and_gradients_close(chamfer_distance(a, b, squared), expected, (a, b))


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("form", ["Clouds", "jagged", "dense", "dense Clouds"])
def test_packed_batches_equal_the_cdist_form(device, form, squared):
    a, b = (torch.randn(count, 3, device=device, requires_grad=True) for count in (38, 60))
    offsets = torch.tensor([0, 20, 40, 60] if "dense" in form else [0, 5, 50, 60], device=device)
    second = {
        "Clouds": Clouds(b, offsets=offsets),
        "jagged": torch.nested.nested_tensor_from_jagged(b, offsets),
        "dense": b.view(3, 20, 3),
        "dense Clouds": Clouds(b.view(3, 20, 3)),
    }[form]
    actual = chamfer_distance(Clouds(a, offsets=[0, 30, 31, 38]), second, squared)
    pairs = zip(a.split([30, 1, 7]), b.split(offsets.diff().tolist()), strict=True)
    expected = torch.stack([compute_reference(*pair, squared) for pair in pairs])
    assert_values_and_gradients_close(actual, expected, (a, b))


def test_identical_clouds_have_zero_distance_and_gradient():
    a = torch.rand(2, 30, 3, requires_grad=True)
    distances = chamfer_distance(a, a.detach().flip(1))
    distances.sum().backward()
    assert not distances.any()
    assert not a.grad.any()


@pytest.mark.parametrize("squared", [False, True])
def test_single_points_give_twice_the_emd(squared):
    a, b = torch.rand(2, 4, 1, 3)
    torch.testing.assert_close(chamfer_distance(a, b, squared), 2 * emd(a, b, squared=squared))


def test_survey_coordinates_keep_their_precision():
    a, b = torch.rand(2, 2, 200, 3, dtype=torch.float64)
    origin = torch.tensor([7e5, 6e6, 100], dtype=torch.float64)
    torch.testing.assert_close(chamfer_distance(a + origin, b + origin), compute_reference(a, b))


def test_half_precision_is_computed_in_float32():
    a, b = torch.rand(2, 2, 50, 3).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        actual = chamfer_distance(a, b)
    torch.testing.assert_close(actual, compute_reference(a.float(), b.float()))


def test_clouds_whose_distance_matrix_would_take_40_gigabytes():
    a = torch.cartesian_prod(torch.arange(100.0), torch.arange(100.0), torch.arange(10.0))[None]
    distance = chamfer_distance(a, a + torch.tensor([0.25, 0, 0]))
    torch.testing.assert_close(distance, torch.tensor([0.5]))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (torch.zeros(3, 9, 3), "a holds 2 clouds and b 3"),
        (torch.zeros(9, 3), r"b must be \[B, N, C\]"),
        (torch.zeros(2, 3, 100), "transpose"),
        (torch.zeros(2, 9, 3).index_fill(1, torch.tensor(4), torch.nan), r"b\[0, 4, 0\] is nan"),
        (Clouds(torch.zeros(9, 3), offsets=[0, 9, 9]), "cloud 1 of b is empty"),
    ],
)
def test_invalid_input_is_named(second, message):
    with pytest.raises(ValueError, match=message):
        chamfer_distance(torch.zeros(2, 9, 3), second)
