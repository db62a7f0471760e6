"""`emd` between unequal sizes and between packed clouds, against POT."""

import itertools
import math
import signal
import threading

import pytest
import torch

from lightning_pcaug import EarthMoversDistance, emd, pairwise_emd
from tests.clouds import FAMILIES, compute_cost_matrix, compute_transport_cost, make_random_pair

TRANSPORT = torch.ops.lightning_pcaug.transport


def make_family_pair(family, n, m, seed=0, dtype=torch.float32):
    """Return clouds of n and m points, keeping the copies and outliers that `family` shares."""
    a, b = FAMILIES[family](*make_random_pair(1, max(n, m), seed, dtype))
    return a[:, :n], b[:, :m]


def get_offsets(sizes):
    return torch.tensor([0, *itertools.accumulate(sizes)])


def assert_plan_is_within_bound(a, b, tolerance, squared):
    """Check that the plan moves the right masses, has the reported cost, and meets the bound."""
    cost, (_, a_row, b_row), mass, _ = TRANSPORT(a, b, None, None, tolerance, squared, False, True)
    costs = compute_cost_matrix(a[0], b[0], squared)
    plan = torch.zeros_like(costs).index_put_((a_row, b_row), mass.double(), accumulate=True)
    for marginal in (plan.sum(0), plan.sum(1)):
        torch.testing.assert_close(marginal * len(marginal), torch.ones_like(marginal).double())
    assert mass.min() >= 0
    assert cost.item() == pytest.approx((plan * costs).sum().item(), rel=1e-6)
    assert cost.item() <= (1 + tolerance) * compute_transport_cost(costs) + 1e-6 * costs.max()
    assert torch.equal(emd(a, b, tolerance, squared), cost)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(
    ("n", "m", "tolerance"),
    [
        (2, 3, 0.01),
        (41, 60, 1e-4),
        (256, 255, 0.01),
        (3, 1000, 1e-4),
        (320, 80, 1e-3),
        (331, 523, 0.01),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_bound_holds_for_any_geometry(family, n, m, tolerance, squared):
    assert_plan_is_within_bound(*make_family_pair(family, n, m), tolerance, squared)


@pytest.mark.parametrize("seed", range(40))
def test_the_bound_holds_for_random_sizes_and_tolerances(seed):
    rng = torch.Generator().manual_seed(seed)
    n, m = torch.randint(1, 200, (2,), generator=rng).tolist()
    a, b = make_family_pair(list(FAMILIES)[seed % len(FAMILIES)], n, m + n * (m == n), seed)
    assert_plan_is_within_bound(a, b, [1e-4, 0.01, 0.5][seed % 3], seed % 2 == 0)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("m", [299, 200, 90])
@pytest.mark.parametrize("family", ["usual", "lattice"])
def test_a_cloud_against_its_subset_or_nearly(family, m, squared):
    a, _ = make_family_pair(family, 300, 300)
    subset = a[:, -m:].flip(1)
    assert_plan_is_within_bound(a, subset, 0.01, squared)
    subset[0, 1] = subset[0, 2]
    assert_plan_is_within_bound(subset, a, 0.01, squared)


def test_removing_one_point_spreads_its_mass_over_all_others():
    a, _ = make_random_pair(1, 65536, dtype=torch.float64)
    expected = (a[0, 1:] - a[0, 0]).norm(dim=1).mean() / 65536
    torch.testing.assert_close(emd(a, a[:, 1:])[0], expected, rtol=1e-9, atol=0)


@pytest.mark.parametrize(("n", "m"), [(65536, 3), (9001, 8999)])
def test_large_collinear_clouds_against_their_sorted_plan(n, m):
    """On a line, the optimum is the area between the two distribution functions."""
    a, b = make_family_pair("collinear", n, m, dtype=torch.float64)
    positions, order = torch.cat([a[0, :, 0], b[0, :, 0]]).sort()
    masses = torch.cat([a.new_full((n,), 1 / n), a.new_full((m,), -1 / m)])
    optimum = (masses[order].cumsum(0)[:-1].abs() * positions.diff()).sum()
    assert optimum * (1 - 1e-9) <= emd(a, b) <= 1.01 * optimum


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float32, 1e-30),
        (torch.float32, 1e30),
        (torch.float64, 1e-250),
        (torch.float64, 1e250),
    ],
)
def test_extreme_scales_change_neither_cost_nor_gradient(dtype, scale):
    a, b = make_family_pair("usual", 30, 41, dtype=dtype)
    scale = 2.0 ** round(math.log2(scale))
    scaled = (a * scale).requires_grad_()
    cost, expected = emd(scaled, b * scale, 1e-4), emd(a.requires_grad_(), b, 1e-4)
    torch.testing.assert_close(cost / scale, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(torch.autograd.grad(cost, scaled), torch.autograd.grad(expected, a))


def test_an_infinite_tolerance_is_accepted():
    assert emd(*make_family_pair("near copy", 300, 299), math.inf).isfinite()


def test_any_thread_count_gives_the_same_result():
    a, b = make_random_pair(5, 500)
    thread_count, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(TRANSPORT(a, b[:, :431], None, None, 0.01, False, False, True))
    finally:
        torch.set_num_threads(thread_count)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("distance", [emd, pairwise_emd])
def test_first_and_second_derivatives(device, distance, squared):
    a, b = make_random_pair(2, 7, dtype=torch.float64)
    inputs = a[:, :5].to(device).requires_grad_(), b.to(device).requires_grad_()
    assert torch.autograd.gradcheck(lambda a, b: distance(a, b, 1e-4, squared), inputs)
    assert torch.autograd.gradgradcheck(lambda a, b: distance(a, b, 1e-4, squared), inputs)


def test_the_gradient_of_large_clouds_agrees_with_a_difference_of_optima():
    a, b = make_family_pair("usual", 401, 300, dtype=torch.float64)
    (gradient,) = torch.autograd.grad(emd(a.requires_grad_(), b, 1e-4), a)
    step = 1e-4 * gradient / gradient.norm()
    low, high = (
        compute_transport_cost(compute_cost_matrix(x[0].detach(), b[0]))
        for x in (a - step, a + step)
    )
    assert (gradient * step).sum().item() == pytest.approx((high - low) / 2, rel=0.01)


def test_coincident_points_have_zero_gradient():
    a = make_random_pair(1, 30)[0].requires_grad_()
    cost = emd(a, a.detach().repeat(1, 3, 1))
    assert cost.item() == 0
    assert torch.equal(torch.autograd.grad(cost, a)[0], torch.zeros_like(a))


def test_half_precision_strides_and_extra_channels(device):
    a, b = (x.to(device).half() for x in make_family_pair("usual", 50, 37))
    wide = torch.cat([a, a], -1).mT.contiguous().mT.requires_grad_()
    cost = emd(wide, b)
    assert torch.equal(cost, emd(a.float(), b.float()))
    (gradient,) = torch.autograd.grad(cost, wide)
    assert (gradient.dtype, gradient[..., 3:].any().item()) == (torch.float16, False)


def test_empty_batches():
    a, b = torch.zeros(0, 20, 3, requires_grad=True), torch.zeros(2, 30, 3)
    assert emd(a, b[:0]).shape == (0,)
    assert pairwise_emd(a, b).shape == (0, 2)
    assert pairwise_emd(b, a).shape == (2, 0)


@pytest.mark.parametrize("squared", [False, True])
def test_packed_clouds_give_each_pairs_cost_and_gradient(device, squared):
    a_sizes, b_sizes = [1, 200, 7, 33], [40, 151, 1, 132]
    a, b = (x[0].to(device).requires_grad_() for x in make_family_pair("usual", 241, 324))
    offsets = {
        "a_offsets": get_offsets(a_sizes).to(device),
        "b_offsets": get_offsets(b_sizes).tolist(),
    }
    costs = emd(a, b, squared=squared, **offsets)
    pairs = zip(a.split(a_sizes), b.split(b_sizes), strict=True)
    expected = torch.cat([emd(x[None], y[None], squared=squared) for x, y in pairs])
    assert torch.equal(costs, expected)
    weights = torch.arange(1.0, 5.0, device=device)
    gradients = (torch.autograd.grad(x, (a, b), weights) for x in (costs, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_against_dense_clouds_of_the_same_size(family):
    a, b = make_family_pair(family, 150, 150)
    costs = compute_cost_matrix(a[0], b[0])
    optimum = compute_transport_cost(costs)
    for cost in (emd(a[0], b, a_offsets=[0, 150]), emd(a, b[0], b_offsets=[0, 150])):
        assert optimum * (1 - 1e-6) <= cost <= 1.01 * optimum + 1e-6 * costs.max()


def test_the_metric_takes_packed_clouds():
    a, b = (x[0] for x in make_family_pair("usual", 50, 70))
    metric = EarthMoversDistance()
    metric.update(a, b, preds_offsets=[0, 20, 50], target_offsets=[0, 45, 70])
    expected = emd(a, b, a_offsets=[0, 20, 50], b_offsets=[0, 45, 70]).mean()
    torch.testing.assert_close(metric.compute(), expected)


@pytest.mark.parametrize(
    ("shape", "offsets", "message"),
    [
        ((30, 3), [0, 10, 31], "a_offsets must start at 0 and end at the point count, 30"),
        ((30, 3), [0, 40, 30], "a_offsets must be sorted"),
        ((30, 3), [0.0, 10.0, 30.0], r"a_offsets must be \[B \+ 1\] integers"),
        ((30, 3), [0, 30, 30], "cloud 1 of a is empty"),
        ((30, 3), [0, 30], "a holds 1 clouds and b 2"),
        ((30, 2), [0, 10, 30], r"must be floating \[T, C\]"),
        ((2, 15, 3), [0, 15, 30], r"must be floating \[T, C\]"),
        ((65547, 3), [0, 10, 65547], "at most 65536 points per cloud, got 65537"),
    ],
)
def test_wrong_packed_input(shape, offsets, message):
    with pytest.raises(ValueError, match=message):
        emd(torch.zeros(shape), torch.zeros(2, 20, 3), a_offsets=offsets)


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_non_finite_packed_input_is_located(device, value):
    a, b = (x[0].to(device) for x in make_family_pair("usual", 50, 70))
    b[69, 2] = float(value)
    with pytest.raises(ValueError, match=rf"finite, but b\[69, 2\] is {value}"):
        emd(a, b, a_offsets=[0, 48, 50], b_offsets=[0, 45, 70])


def test_packed_clouds_compile():
    a, b = (x[0].requires_grad_() for x in make_family_pair("usual", 50, 70))
    offsets = {"a_offsets": get_offsets([20, 30]), "b_offsets": get_offsets([45, 25])}
    arguments = (a, b, *offsets.values(), 0.01, False, False, True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(TRANSPORT, arguments, test_utils=checks)
    compiled = torch.compile(emd, backend="aot_eager", fullgraph=True)
    gradients = (torch.autograd.grad(f(a, b, **offsets).sum(), (a, b)) for f in (compiled, emd))
    torch.testing.assert_close(*gradients)


def test_ctrl_c_ends_a_call_that_would_take_many_minutes():
    a, b = make_family_pair("repeated in both", 65536, 65535)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            emd(a.expand(16, -1, -1), b.expand(16, -1, -1), 1e-4)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous_handler)
