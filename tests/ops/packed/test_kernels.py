"""Each packed operation against a NumPy reference that handles one cloud at a time."""

import colorsys
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from scipy.interpolate import RegularGridInterpolator

from lightning_pcaug.ops import packed
from lightning_pcaug.ops.packed import elastic

# Empty and one-point clouds, partial vectors and blocks, and more than one chunk.
COUNTS = [0, 1, 7, 0, 300, 33_001, 0]
SURVEY_ORIGIN = [651_234.5, 6_861_234.25, 80.0]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def make_batch(device, dtype=torch.float32, counts=COUNTS):
    xyz = (torch.rand(sum(counts), 3, dtype=torch.float64) - 0.5) * torch.tensor([4, 3, 2])
    if dtype == torch.float64:
        xyz += torch.tensor(SURVEY_ORIGIN, dtype=dtype)
    return xyz.to(device, dtype), packed.get_offsets(torch.tensor(counts, device=device))


def split_clouds(values, offsets):
    return [values[begin:end].cpu().numpy() for begin, end in pairwise(offsets.tolist())]


def assert_clouds_close(actual, offsets, expected, tolerance=1e-5):
    for cloud, reference in zip(split_clouds(actual, offsets), expected, strict=True):
        np.testing.assert_allclose(cloud, reference, rtol=0, atol=tolerance)


def normalise(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@DTYPES
def test_bounds_and_means(device, dtype):
    xyz, offsets = make_batch(device, dtype)
    actual = (*packed.get_bounds(xyz, offsets), packed.get_means(xyz, offsets))
    clouds = [c.astype(float) if len(c) else np.zeros((1, 3)) for c in split_clouds(xyz, offsets)]
    for values, reduce in zip(actual, (np.min, np.max, np.mean), strict=True):
        expected = [reduce(cloud, 0) for cloud in clouds]
        np.testing.assert_allclose(values.cpu(), expected, rtol=0, atol=1e-5)


@DTYPES
@pytest.mark.parametrize("is_diagonal", [False, True])
def test_affine_maps_and_normals(device, dtype, is_diagonal):
    xyz, offsets = make_batch(device, dtype)
    matrix = torch.randn(len(COUNTS), 3, 3, dtype=dtype) * (torch.eye(3) if is_diagonal else 1)
    translation = torch.randn(len(COUNTS), 3, dtype=dtype)
    clouds = zip(split_clouds(xyz, offsets), matrix.numpy(), translation.numpy(), strict=True)
    moved = packed.apply_affine(xyz, offsets, matrix.to(device), translation.to(device))
    assert moved.is_contiguous()
    assert_clouds_close(moved, offsets, [cloud @ m + t for cloud, m, t in clouds])

    normals = torch.randn_like(xyz)
    clouds = zip(split_clouds(normals, offsets), matrix.double().numpy(), strict=True)
    expected = [normalise(cloud @ np.linalg.inv(m).T) for cloud, m in clouds]
    actual = packed.transform_normals(normals, offsets, matrix.to(device))
    assert_clouds_close(actual, offsets, expected, 1e-4)
    assert not packed.transform_normals(normals * 0, offsets, matrix.to(device)).any()


@pytest.mark.parametrize("width", [1, 2, 3])
def test_scale_and_shift(device, width):
    xyz, offsets = make_batch(device)
    values, (scale, shift) = xyz[:, :width], torch.randn(2, len(COUNTS), width)
    actual = packed.scale_and_shift(values, offsets, scale.to(device), shift.to(device), (0, 1))
    clouds = zip(split_clouds(values, offsets), scale.numpy(), shift.numpy(), strict=True)
    assert_clouds_close(actual, offsets, [np.clip(cloud * a + b, 0, 1) for cloud, a, b in clouds])


def test_noise_is_normal_and_uncorrelated(device):
    zeros, offsets = make_batch(device, counts=[70_000, 70_000, 10])
    sigma = torch.tensor([1.0, 2.0, 0.0], device=device)
    noise = packed.add_noise(zeros * 0, offsets, sigma, None)
    first, second, third = (cloud.ravel() for cloud in split_clouds(noise, offsets))
    assert not third.any()
    assert stats.kstest(np.concatenate([first, second / 2]), "norm").pvalue > 1e-3
    assert 4 < np.abs(first).max() < 7
    for power in (1, 2):
        assert abs(np.corrcoef(first**power, second**power)[0, 1]) < 0.01
        for lag in (1, 3, 384, 768, 3 * 2**15):
            assert abs(np.corrcoef(first[lag:] ** power, first[:-lag] ** power)[0, 1]) < 0.012


def test_noise_is_clipped_and_reproducible(device):
    xyz, offsets = make_batch(device)
    first, second, third = (
        packed.add_noise(xyz * 0, offsets, 1.0, torch.Generator().manual_seed(seed), 0.5, (-9, 0.2))
        for seed in (1, 1, 2)
    )
    assert (float(first.min()), float(first.max())) == pytest.approx((-0.5, 0.2))
    assert torch.equal(first, second)
    assert not torch.equal(first, third)


def test_hue_and_saturation(device):
    colours = torch.cat([torch.rand(200, 3), torch.randint(3, (100, 3)) / 2]).to(device)
    offsets = torch.tensor([0, 100, 300], device=device)
    shifts, scales = [-0.4, 0.3], [0.8, 1.5]
    expected = []
    for cloud, shift, scale in zip(split_clouds(colours, offsets), shifts, scales, strict=True):
        hsv = (colorsys.rgb_to_hsv(*colour) for colour in cloud.tolist())
        expected.append(
            [colorsys.hsv_to_rgb((h + shift) % 1, min(s * scale, 1), v) for h, s, v in hsv]
        )
    parameters = torch.tensor([shifts, scales], device=device)
    assert_clouds_close(packed.shift_hue(colours, offsets, *parameters), offsets, expected)


@DTYPES
def test_distances_and_boxes(device, dtype):
    xyz, offsets = make_batch(device, dtype)
    centres = xyz[: len(COUNTS)]
    clouds = zip(split_clouds(xyz, offsets), centres.cpu().numpy(), strict=True)
    expected = [np.square(cloud - centre).sum(1) for cloud, centre in clouds]
    assert_clouds_close(packed.get_squared_distances(xyz, offsets, centres), offsets, expected)

    clouds = zip(split_clouds(xyz, offsets), centres.cpu().numpy(), strict=True)
    expected = [((cloud >= low) & (cloud <= low + 1)).all(1) for cloud, low in clouds]
    mask = packed.mask_in_box(xyz, offsets, centres, centres + 1)
    assert np.array_equal(mask.cpu(), np.concatenate(expected))
    index, new_offsets = packed.select_masked(mask, offsets)
    assert np.array_equal(index.cpu(), np.flatnonzero(np.concatenate(expected)))
    assert new_offsets.diff().tolist() == [cloud.sum() for cloud in expected]


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("counts", [[0, 1, 3, 0, 299, 20_000, 0], [5, 0, 9, 0, 1, 33_000, 0]])
def test_lowest_scores(device, has_ties, counts):
    xyz, offsets = make_batch(device)
    scores = xyz[:, 0].floor() if has_ties else xyz[:, 0]
    clouds = zip(split_clouds(scores, offsets), counts, offsets.tolist(), strict=False)
    expected = [np.argsort(cloud, kind="stable")[:count] + first for cloud, count, first in clouds]
    actual = packed.select_lowest(scores, offsets, torch.tensor(counts, device=device))
    assert np.array_equal(actual.cpu(), np.sort(np.concatenate(expected)))


def test_random_masks_and_permutations_are_uniform(device):
    offsets = torch.arange(4001, device=device) * 5
    mask = packed.mask_random(offsets, 20_000, offsets.new_full((4000,), 2), None).view(-1, 5)
    assert (mask.sum(1) == 2).all()
    assert stats.chisquare(mask.sum(0).cpu()).pvalue > 1e-3
    index = packed.shuffle_rows(offsets, 20_000, None).view(-1, 5)
    assert torch.equal(index.sort(1).values.flatten().cpu(), torch.arange(20_000))
    permutations, counts = (index % 5).unique(dim=0, return_counts=True)
    assert len(permutations) == 120
    assert stats.chisquare(counts.cpu()).pvalue > 1e-3


@DTYPES
@pytest.mark.parametrize("is_random", [False, True])
def test_grid_cells(device, dtype, is_random):
    xyz, offsets = make_batch(device, dtype)
    xyz[::2] = xyz[::2].round(decimals=1)  # on cell boundaries
    cells = packed.get_cell_keys(xyz, offsets, 0.1)
    representatives = torch.empty_like(cells.keys)
    mask = packed.choose_per_cell(cells, offsets, is_random, None, representatives)
    assert torch.equal(mask.nonzero()[:, 0], representatives.unique())
    columns = (xyz, packed.unpack_cell_keys(*cells), representatives)
    clouds = zip(*(split_clouds(c, offsets) for c in columns), offsets.tolist(), strict=False)
    for cloud, actual, chosen, first_row in clouds:
        expected = np.floor(cloud.astype(float) / 0.1)
        expected -= expected.min(0, initial=np.inf)
        assert np.array_equal(actual, expected)
        assert np.array_equal(expected[chosen - first_row], expected)
        first_members = np.unique(expected, axis=0, return_index=True)[1]
        assert len(np.unique(chosen)) == len(first_members)
        assert is_random or set(chosen - first_row) == set(first_members)


def test_every_member_of_a_cell_is_equally_likely(device):
    # Cells of three points, beside one of four: a remainder would favour the first member.
    xyz = torch.cat([torch.arange(18_000) // 3, torch.full((4,), -1)])[:, None].repeat(1, 3) + 0.5
    offsets = torch.tensor([0, len(xyz)], device=device)
    cells = packed.get_cell_keys(xyz.to(device), offsets, 1.0)
    mask = packed.choose_per_cell(cells, offsets, True, None)
    assert stats.chisquare(mask[:-4].view(-1, 3).sum(0).cpu()).pvalue > 1e-3


def build_reference_field(noise, shape, origin, spacing):
    field = noise.reshape(*shape, 3).astype(float)
    for axis in (0, 1, 2) * 2:
        field = ndimage.uniform_filter1d(field, 3, axis, mode="constant")
    axes = [start + spacing * np.arange(count) for start, count in zip(origin, shape, strict=True)]
    return RegularGridInterpolator(axes, field, bounds_error=False, fill_value=None)


@DTYPES
def test_elastic_distortion(device, dtype):
    xyz, offsets = make_batch(device, dtype, [0, 1, 700, 40, 5])
    normals = torch.nn.functional.normalize(torch.randn(xyz.shape, device=device))
    magnitude = torch.tensor([1.0, 0.4, 0.8, 1.6, 0.0], device=device)
    lattices = elastic.sample_lattices(xyz, offsets, 0.3, None)
    moved, new_normals = elastic.displace_points(xyz, normals, offsets, lattices, magnitude)
    without_normals, _ = elastic.displace_points(xyz, None, offsets, lattices, magnitude)
    torch.testing.assert_close(without_normals, moved, rtol=0, atol=1e-6)
    noise = split_clouds(lattices.noise, lattices.node_offsets)
    for cloud in range(1, 5):
        rows = slice(offsets[cloud], offsets[cloud + 1])
        points = xyz[rows].double().cpu().numpy()
        shape = (np.ptp(points, axis=0) // 0.3).astype(int) + 3
        origin = points.min(0)
        field = build_reference_field(
            noise[cloud] * float(magnitude[cloud]), shape, [-0.3] * 3, 0.3
        )
        local = points - origin
        np.testing.assert_allclose(moved[rows].cpu(), points + field(local), rtol=0, atol=1e-5)

        # Tangents follow the Jacobian, which is discontinuous on the faces of cells.
        is_interior = (np.abs(local / 0.3 - np.round(local / 0.3)) > 1e-3).all(1)
        differences = [field(local + 1e-6 * axis) - field(local) for axis in np.eye(3)]
        jacobians = np.eye(3) + np.stack(differences, 1) / 1e-6
        expected = np.linalg.solve(jacobians, normals[rows, :, None].cpu().numpy())[..., 0]
        expected *= np.linalg.det(jacobians)[:, None]
        actual = new_normals[rows].cpu().numpy()
        np.testing.assert_allclose(actual[is_interior], normalise(expected)[is_interior], atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bool, ()),
        (torch.bfloat16, ()),
        (torch.uint8, (3,)),
        (torch.int32, ()),
        (torch.int64, ()),
        (torch.float32, (3,)),
        (torch.float32, (2, 2)),
        (torch.float64, (3,)),
        (torch.float16, (7,)),
        (torch.float32, (0,)),
    ],
)
def test_gather_rows(device, dtype, shape):
    values = torch.randint(100, (50, *shape), device=device).to(dtype)
    for index in (torch.randint(25, (40_000,)), torch.arange(0)):
        assert torch.equal(packed.gather_rows(values[::2], index.to(device)), values[::2][index])


@DTYPES
@pytest.mark.parametrize(("start", "stop"), [(0, 3), (3, 4), (2, 7), (0, 7)])
def test_columns(device, dtype, start, stop):
    points = torch.rand(40_000, 7, dtype=dtype, device=device)
    assert torch.equal(packed.select_columns(points, start, stop), points[:, start:stop])
    expected = points.clone()
    expected[:, start:stop] = values = torch.rand(40_000, stop - start, device=device)
    assert torch.equal(packed.replace_columns(points, start, values), expected)
    assert not torch.equal(points, expected)


def test_expand_ranges(device):
    starts, counts = torch.tensor([[5, 9, 0, 5], [2, 0, 3, 1]], device=device)
    assert packed.expand_ranges(starts, counts).tolist() == [5, 6, 0, 1, 2, 5]
    assert packed.get_cloud_index(packed.get_offsets(counts), 6).tolist() == [0, 0, 2, 2, 2, 3]


def test_kernels_reject_indices_out_of_range():
    xyz = torch.zeros(5, 3)
    for offsets in ([0, 4, 2, 5], [1, 5], [0, 6]):
        with pytest.raises(ValueError, match="offsets must be sorted"):
            packed.get_bounds(xyz, torch.tensor(offsets))
    for row in (-1, 5):
        with pytest.raises(IndexError, match="index must be"):
            packed.gather_rows(xyz, torch.tensor([row]))


def test_results_do_not_depend_on_the_thread_count():
    xyz, offsets = make_batch("cpu")
    original, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            rng = torch.Generator().manual_seed(0)
            noisy = packed.add_noise(xyz, offsets, 0.1, rng)
            cells = packed.get_cell_keys(noisy, offsets, 0.2)
            results.append((noisy, packed.choose_per_cell(cells, offsets, True, rng)))
    finally:
        torch.set_num_threads(original)
    assert all(map(torch.equal, *results))


@DTYPES
@pytest.mark.parametrize("width", [1, 3, 4])
def test_zero_rows(device, dtype, width):
    values = torch.rand(width, 40_000, dtype=dtype, device=device).T
    values[::7] = torch.nan
    mask = torch.rand(40_000, device=device) < 0.3
    expected = np.where(mask.cpu()[:, None], 0, values.cpu())
    np.testing.assert_array_equal(packed.zero_rows(values, mask).cpu(), expected)


def test_outputs_on_huge_pages_are_complete():
    xyz, offsets = make_batch("cpu", counts=[400_001])
    assert torch.equal(packed.scale_and_shift(xyz, offsets), xyz)
    assert torch.equal(packed.gather_rows(xyz, torch.arange(len(xyz))), xyz)
