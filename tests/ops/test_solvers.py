"""The contract of `match`: for the CPU solver, and for the kernel under the shim and on a GPU."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from lightning_pcaug.ops import Matching, match
from tests import shim
from tests.clouds import FAMILIES, compute_cost_matrix, compute_transport_cost, make_random_pair


def match_on_gpu(a, b, **options):
    return Matching(*(part.cpu() for part in match(a.cuda(), b.cuda(), **options)))


@pytest.fixture(params=["cpu", "shim", pytest.param("cuda", marks=pytest.mark.cuda)])
def solve(request):
    return {"cpu": match, "shim": shim.match, "cuda": match_on_gpu}[request.param]


def compute_optimal_costs(a, b, squared):
    return [
        compute_transport_cost(compute_cost_matrix(x, y, squared))
        for x, y in zip(a, b, strict=True)
    ]


def assert_contract(result, a, b, tolerance=0.01, squared=False, unit=1.0, optima=None):
    """`unit` is a length that brings the reference's arithmetic into range."""
    for k, (index, distance, gap) in enumerate(zip(*result, strict=True)):
        costs = compute_cost_matrix(a[k], b[k], squared, unit)
        optimum = optima[k] if optima else costs[linear_sum_assignment(costs)].mean()
        assert index.sort().values.tolist() == list(range(len(costs)))
        paid = costs.gather(1, index[:, None])[:, 0]
        assert 0 <= gap.item() <= tolerance
        assert paid.mean() <= (1 + gap.double()) * optimum + 1e-6 * costs.max()
        if unit == 1 or not squared:
            torch.testing.assert_close(distance.double() / unit, paid, rtol=1e-6, atol=0)


@pytest.mark.parametrize("points", [1, 2, 3, 20, 31, 33, 64, 65, 129, 385, 1000, 1025])
def test_any_size(solve, points):
    a, b = make_random_pair(2, points)
    assert_contract(solve(a, b), a, b)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("tolerance", [1e-4, 0.01, 0.5])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_geometry(solve, family, tolerance, squared):
    a, b = FAMILIES[family](*make_random_pair(2, 150))
    assert_contract(solve(a, b, tolerance=tolerance, squared=squared), a, b, tolerance, squared)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_geometry_where_the_cpu_skips_blocks(family, squared):
    a, b = FAMILIES[family](*make_random_pair(1, 1090))
    optima = compute_optimal_costs(a, b, squared)
    for tolerance in (1e-4, 0.01, 0.1):
        assert_contract(match(a, b, tolerance, squared), a, b, tolerance, squared, optima=optima)


@pytest.mark.parametrize("points", [2049, 8300, 16500, 33000])
def test_large_clouds_with_a_known_optimum(points):
    """Nothing is cheaper than moving every point by the same shift."""
    a, shift = make_random_pair(1, points)[0], torch.tensor([0.6, 0.0, 0.8])
    result = match(a, a.flip(1) + shift, squared=True, tolerance=0.05)
    assert torch.equal(result.index.sort().values[0], torch.arange(points))
    assert 1 - 1e-5 <= result.distance.mean() <= 1 + result.gap + 1e-4 <= 1.0501


def test_large_clouds_that_no_bound_can_prune():
    a, b = FAMILIES["repeated in a"](*make_random_pair(1, 2200))
    assert_contract(match(a, b), a, b, optima=compute_optimal_costs(a, b, False))


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (torch.float32, 1e-30, 0),
        (torch.float32, 1e30, 0),
        (torch.float32, 1, 1e6),
        (torch.float64, 1e-300, 0),
        (torch.float64, 1e307, 0),
        (torch.float64, 1e-3, 1e10),
    ],
)
def test_any_scale_and_offset(solve, dtype, scale, offset, squared):
    a, b = (cloud * scale + offset for cloud in make_random_pair(2, 70, dtype=dtype))
    result = solve(a, b, tolerance=1e-4, squared=squared)
    assert_contract(result, a, b, 1e-4, squared, unit=scale)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("noise", [1e-5, 1e-6, 1e-7])
def test_differences_at_the_floor(solve, noise, squared):
    a, b = make_random_pair(3, 60, dtype=torch.float64)
    a, b = a[:, :4].repeat(1, 15, 1) + noise * a, a[:, :4].repeat(1, 15, 1) + noise * b
    assert_contract(solve(a, b, tolerance=1e-4, squared=squared), a, b, 1e-4, squared)


def test_against_brute_force(solve):
    a, b = make_random_pair(40, 6)
    orders = torch.tensor(list(itertools.permutations(range(6))))
    optimum = (a[:, None] - b[:, orders]).norm(dim=-1).mean(-1).amin(1)
    cost = solve(a, b, tolerance=1e-4).distance.mean(1)
    torch.testing.assert_close(cost, optimum, rtol=1.1e-4, atol=0)


def test_each_cost_gets_its_own_matching(solve):
    a = torch.tensor([[[0.0, 0, 0], [-1, 0.5, 0]]])
    b = torch.tensor([[[0.0, 0, 0], [1, 0.5, 0]]])
    assert solve(a, b).index.tolist() == [[0, 1]]
    assert solve(a, b, squared=True).index.tolist() == [[1, 0]]


@pytest.mark.parametrize("squared", [False, True])
def test_a_copy_is_matched_point_by_point(solve, squared):
    a, b = make_random_pair(3, 90)
    a[:, 45:] = a[:, :45]
    b[::2] = a[::2]
    b[2, -1, 2] += 1
    result = solve(a, b, squared=squared)
    assert result.index[0].tolist() == list(range(90))
    assert (result.distance[0].max(), result.gap[0]) == (0, 0)
    assert_contract(result, a, b, squared=squared)


def test_infinite_tolerance_still_gives_a_permutation(solve):
    a, b = make_random_pair(2, 200)
    assert_contract(solve(a, b, tolerance=float("inf")), a, b, float("inf"))


def test_a_pair_does_not_depend_on_its_batch(solve):
    a, b = make_random_pair(5, 100)
    assert torch.equal(solve(a, b).index[3:4], solve(a[3:4], b[3:4]).index)


@pytest.mark.parametrize("solve", ["shim", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_the_kernel_shows_non_finite_input_as_nan(solve, bad):
    a, b = make_random_pair(3, 40)
    a[0, 39, 2] = b[2, 0, 0] = bad
    a[2] = b[2]
    result = {"shim": shim.match, "cuda": match_on_gpu}[solve](a, b)
    assert result.gap.isnan().tolist() == [True, False, True]
    assert result.distance[[0, 2]].isnan().all()
    assert result.index[0].tolist() == list(range(40))
    assert_contract([part[1:2] for part in result], a[1:2], b[1:2])


@pytest.mark.parametrize(
    ("family", "pairs", "points"),
    [("usual", 7, 200), ("usual", 1, 5000), ("usual", 3, 4100), ("repeated in a", 1, 4100)],
)
def test_thread_count_does_not_change_the_result(family, pairs, points):
    a, b = FAMILIES[family](*make_random_pair(pairs, points))
    before, results = torch.get_num_threads(), []
    for threads in (1, 2, 5, before):
        torch.set_num_threads(threads)
        results.append(match(a, b))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("family", ["usual", "repeated in both"])
def test_block_size_thread_order_and_memory_do_not_change_the_kernels_result(family):
    a, b = FAMILIES[family](*make_random_pair(1, 700))
    expected = shim.match(a, b)
    for seed, (threads, in_shared) in enumerate([(32, True), (96, False), (1024, True)], 1):
        result = shim.match(a, b, threads=threads, in_shared=in_shared, seed=seed)
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.cuda
def test_clouds_too_large_for_shared_memory():
    a, b = make_random_pair(2, 9000)
    on_gpu, reference = match_on_gpu(a, b), match(a, b, tolerance=1e-3)
    assert torch.equal(on_gpu.index.sort().values, torch.arange(9000).expand(2, -1))
    assert (on_gpu.gap <= 0.01).all()
    assert (on_gpu.distance.mean(1) <= (1 + on_gpu.gap) * reference.distance.mean(1)).all()


@pytest.mark.parametrize("instruction_set", ["avx2", "baseline"])
def test_narrower_instruction_sets(instruction_set):
    chosen = "(any_ or floor or brute or neighbours or pooling or packed) and cpu and not narrower"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", os.path.dirname(__file__), "-k", chosen],
        env={**os.environ, "PCAUG_MAX_ISA": instruction_set},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
