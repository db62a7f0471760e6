"""The CUDA kernel for large clouds: under the shim, which runs it at any size, and on a GPU."""

from functools import partial

import pytest
import torch

from lightning_pcaug.ops import match, native
from tests import shim
from tests.clouds import FAMILIES, make_random_pair
from tests.ops.test_solvers import assert_contract, compute_optimal_costs, match_on_gpu

match_under_shim = partial(shim.match, multiscale=True)


@pytest.fixture
def _multiscale_enabled(monkeypatch):
    monkeypatch.setenv("PCAUG_CUDA_MULTISCALE", "1")


@pytest.fixture(params=["shim", pytest.param("cuda", marks=pytest.mark.cuda)])
def solver(request, _multiscale_enabled):
    """The kernel, and a small point count at which it runs with more than one level."""
    return {"shim": (match_under_shim, 261), "cuda": (match_on_gpu, 2051)}[request.param]


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_bound_holds_for_any_geometry(solver, family, squared):
    solve, point_count = solver
    a, b = FAMILIES[family](*make_random_pair(1, point_count))
    result = solve(a, b, squared=squared)
    assert_contract(result, a, b, squared=squared, optima=compute_optimal_costs(a, b, squared))


@pytest.mark.parametrize("tolerance", [1e-4, float("inf")])
def test_extreme_tolerances_in_float64(solver, tolerance):
    solve, point_count = solver
    a, b = (1e-3 * cloud + 1e10 for cloud in make_random_pair(1, point_count, dtype=torch.float64))
    result = solve(a, b, tolerance=tolerance)
    assert_contract(result, a, b, tolerance, optima=compute_optimal_costs(a, b, False))


def test_copies_and_non_finite_pairs_do_not_affect_their_batch(solver):
    solve, point_count = solver
    a, b = make_random_pair(3, point_count)
    a[0, -1, 2], b[1] = float("nan"), a[1]
    result = solve(a, b)
    assert result.gap.isnan().tolist() == [True, False, False]
    assert result.distance[0].isnan().all()
    assert result.index[:2].tolist() == [list(range(point_count))] * 2
    assert torch.equal(result.index[2:], solve(a[2:], b[2:]).index)


def test_blocks_of_several_rows_with_a_known_optimum(solver):
    """Nothing is cheaper than moving every point by the same shift."""
    solve, _ = solver
    a = torch.rand(1, 8300, 3, generator=torch.Generator().manual_seed(0))
    result = solve(a, a.flip(1) + torch.tensor([0.6, 0.0, 0.8]), squared=True)
    assert torch.equal(result.index.sort().values[0], torch.arange(8300))
    assert 1 - 1e-5 <= result.distance.mean() <= 1 + result.gap + 1e-4 <= 1.0101


def test_block_size_and_thread_order_do_not_change_the_result():
    a, b = make_random_pair(1, 530)
    expected = match_under_shim(a, b, tolerance=0.05)
    for seed, threads in enumerate([32, 768], 1):
        result = match_under_shim(a, b, tolerance=0.05, threads=threads, seed=seed)
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_evaluates_far_fewer_distances_than_the_exhaustive_kernel():
    a, b = make_random_pair(1, 2048)
    result, *_, multiscale_count = shim.match_counted(a, b, tolerance=0.05, multiscale=True)
    *_, exhaustive_count = shim.match_counted(a, b, tolerance=0.05)
    assert_contract(result, a, b, 0.05, optima=compute_optimal_costs(a, b, False))
    assert 3 * multiscale_count < exhaustive_count


@pytest.mark.cuda
def test_the_switch_applies_from_2048_points(monkeypatch):
    def get_workspace_bytes(setting):
        monkeypatch.setenv("PCAUG_CUDA_MULTISCALE", setting)
        return [native.extension.match_workspace(points, 0) for points in (2047, 2048)]

    disabled, enabled = get_workspace_bytes("0"), get_workspace_bytes("1")
    assert disabled[0] == enabled[0]
    assert disabled[1] < enabled[1]


@pytest.mark.cuda
@pytest.mark.usefixtures("_multiscale_enabled")
def test_capture_in_a_cuda_graph():
    """Capture fails on any host synchronisation."""
    a, b = (cloud.cuda() for cloud in make_random_pair(4, 6000))
    expected = match(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = match(a, b)
    graph.replay()
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
