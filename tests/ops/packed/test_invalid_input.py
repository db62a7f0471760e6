"""Invalid input to the CPU kernels raises or propagates. Run with AddressSanitizer after edits."""

import math

import pytest
import torch

from lightning_pcaug.ops import packed

OFFSETS = torch.tensor([0, 0, 300, 301])
COUNTS = torch.tensor([0, 100, 1])
VECTORS, MATRICES = torch.ones(3, 3), torch.ones(3, 3, 3)

# Functions of `(xyz, offsets)` that accept any coordinates.
OPERATIONS = {
    "add_noise": lambda *batch: packed.add_noise(*batch, 0.1, None),
    "apply_affine": lambda *batch: packed.apply_affine(*batch, MATRICES),
    "get_means": packed.get_means,
    "get_squared_distances": lambda *batch: packed.get_squared_distances(*batch, VECTORS),
    "mask_in_box": lambda *batch: packed.mask_in_box(*batch, -VECTORS, VECTORS),
    "mask_lowest": lambda xyz, offsets: packed.mask_lowest(xyz[:, 0], offsets, COUNTS),
    "scale_and_shift": lambda *batch: packed.scale_and_shift(*batch, VECTORS),
    "shift_hue": lambda *batch: packed.shift_hue(*batch, VECTORS[0], VECTORS[0]),
    "transform_normals": lambda *batch: packed.transform_normals(*batch, MATRICES),
}
EACH_OPERATION = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
EXTREME_VALUES = [math.nan, math.inf, -math.inf, 3e38]


def displace(xyz, lattices):
    return packed.displace_points(xyz, torch.ones(301, 3), OFFSETS, lattices, VECTORS[0])[0]


@EACH_OPERATION
def test_extreme_coordinates_do_not_affect_another_cloud(operation):
    xyz = torch.rand(3, 301).T  # not contiguous
    torch.manual_seed(0)
    expected = operation(xyz.contiguous(), OFFSETS)[-1]
    for value in EXTREME_VALUES:
        xyz[:300:2] = value
        torch.manual_seed(0)
        assert torch.equal(operation(xyz, OFFSETS)[-1], expected)


@EACH_OPERATION
def test_empty_clouds_are_accepted(operation):
    assert not operation(torch.empty(0, 3), OFFSETS * 0).any()


@EACH_OPERATION
@pytest.mark.parametrize("offsets", [[0], [0, 9, 5, 301], [-1, 0, 5, 301], [0, 0, 5, 302]])
def test_invalid_offsets_raise(operation, offsets):
    with pytest.raises(ValueError, match="offsets must be sorted"):
        operation(torch.rand(301, 3), torch.tensor(offsets, dtype=torch.int64))


@pytest.mark.parametrize("value", EXTREME_VALUES)
def test_grids_and_lattices_reject_extreme_coordinates(value):
    xyz = torch.rand(301, 3)
    lattices = packed.sample_lattices(xyz, OFFSETS, 0.3, None)
    xyz[5] = value
    assert displace(xyz, lattices)[6:].isfinite().all()
    with pytest.raises(ValueError, match=r"finite|increase"):
        packed.sample_lattices(xyz, OFFSETS, 0.3, None)
    with pytest.raises(ValueError, match=r"finite|increase"):
        packed.get_cell_keys(xyz, OFFSETS, 0.3)


def test_lattices_that_do_not_match_their_noise_raise():
    xyz = torch.rand(301, 3)
    lattices = packed.sample_lattices(xyz, OFFSETS, 0.3, None)
    shapes, node_offsets = lattices.shapes, lattices.node_offsets
    for changes in (
        {"shapes": shapes + 1},
        {"shapes": shapes * torch.tensor([-1, -1, 1])},
        {"node_offsets": node_offsets[[0, -1]]},
    ):
        with pytest.raises(ValueError, match="each cloud needs a lattice"):
            displace(xyz, lattices._replace(**changes))


def test_arguments_of_the_wrong_rank_raise():
    with pytest.raises(TypeError):
        packed.add_noise(torch.rand(301), OFFSETS, 0.1, None)
    with pytest.raises(TypeError):
        packed.gather_rows(torch.rand(5, 3), torch.zeros(2, 2, dtype=torch.int64))
    with pytest.raises(ValueError, match="rows of the same size"):
        packed.gather_rows(torch.tensor(1.0), torch.tensor([0]))


def test_counts_are_clamped_to_the_cloud_sizes():
    counts = torch.tensor([5, -1, 2**40])
    for mask in (
        packed.mask_random(OFFSETS, 301, counts, None),
        packed.mask_lowest(torch.rand(301), OFFSETS, counts),
    ):
        assert mask.nonzero().tolist() == [[300]]
