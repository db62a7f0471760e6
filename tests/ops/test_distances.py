"""`emd`, `pairwise_emd` and the metric: on a CPU, the shim and a GPU."""

import math
import subprocess
import sys

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from lightning_pcaug import EarthMoversDistance, emd, match, pairwise_emd
from lightning_pcaug.ops import distances, matching
from tests import shim
from tests.clouds import FAMILIES, compute_cost_matrix, compute_transport_cost, make_random_pair


@pytest.fixture(params=["cpu", *shim.GPUS])
def solver_device(request, monkeypatch):
    """A device; the shim stands in for the solver on the CPU's."""
    if request.param == "shim":
        monkeypatch.setattr(matching, "solve_matching", shim.match)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def _small_tiles(monkeypatch):
    monkeypatch.setattr(distances, "_choose_tile_shape", lambda *_: (2, 3))


def assert_within_bound(cost, a, b, tolerance=0.01, squared=False):
    costs = compute_cost_matrix(a, b, squared)
    points = math.lcm(*costs.shape)
    square = costs.repeat(points // len(a), points // len(b))
    for optimum in (compute_transport_cost(costs), square[linear_sum_assignment(square)].mean()):
        assert optimum * (1 - 1e-5) <= cost.item() <= (1 + tolerance) * optimum + 1e-6 * costs.max()


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_geometry_of_equal_sizes(solver_device, family, squared):
    a, b = FAMILIES[family](*make_random_pair(1, 90))
    cost = emd(a.to(solver_device), b.to(solver_device), squared=squared)
    assert_within_bound(cost, a[0], b[0], squared=squared)


def test_one_point_takes_all_the_mass(solver_device):
    a, b = (x.to(solver_device) for x in make_random_pair(3, 50))
    torch.testing.assert_close(emd(a[:, :1], b), (b - a[:, :1]).norm(dim=-1).mean(1))


def test_equal_sizes_give_the_matchings_mean(solver_device):
    a, b = (x.to(solver_device) for x in make_random_pair(3, 50))
    assert torch.equal(emd(a, b), match(a, b).distance.mean(1))


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("distance", [emd, pairwise_emd])
@pytest.mark.parametrize(("n", "m"), [(4, 6), (6, 2), (5, 5)])
def test_gradients(device, distance, n, m, squared):
    a, b = make_random_pair(2, 6, dtype=torch.float64)
    a, b = a[:, :n].to(device).requires_grad_(), b[:, :m].to(device).requires_grad_()
    assert torch.autograd.gradcheck(lambda a, b: distance(a, b, 1e-4, squared), (a, b))


def test_unequal_sizes_compile():
    a, b = make_random_pair(2, 30)
    compiled = torch.compile(emd, backend="aot_eager", fullgraph=True)
    for m in (20, 12):
        torch.testing.assert_close(compiled(a, b[:, :m]), emd(a, b[:, :m]))


@pytest.mark.parametrize("distance", [emd, pairwise_emd])
def test_the_size_limit_applies_to_each_cloud(distance):
    a, b = torch.zeros(1, 65535, 3), torch.ones(1, 65536, 3)
    assert distance(a, b).item() == pytest.approx(3**0.5)
    with pytest.raises(ValueError, match="at most 65536 points"):
        distance(a, torch.zeros(1, 65537, 3))


def test_batches_of_two_sizes_are_sent_to_pairwise_emd():
    with pytest.raises(ValueError, match="pairwise_emd"):
        emd(torch.zeros(2, 20, 3), torch.zeros(3, 40, 3))


@pytest.mark.usefixtures("_small_tiles")
@pytest.mark.parametrize("distance", [emd, pairwise_emd])
def test_non_finite_input_is_located_in_the_callers_tensor(distance):
    a, b = make_random_pair(5, 30)
    a[4, 7, 1] = math.inf
    with pytest.raises(ValueError, match=r"finite, but a\[4, 7, 1\] is inf"):
        distance(a[:, :20], b)


@pytest.mark.usefixtures("_small_tiles")
@pytest.mark.parametrize(("n", "m"), [(40, 40), (20, 40), (30, 20)])
def test_each_entry_is_that_pairs_emd(solver_device, n, m):
    a, b = make_random_pair(7, 40)
    a, b = a[:5, :n].to(solver_device), b[:, :m].to(solver_device)
    matrix = pairwise_emd(a, b)
    torch.testing.assert_close(matrix, torch.stack([emd(x.expand(7, -1, -1), b) for x in a]))
    assert_within_bound(matrix[4, 2], a[4].cpu(), b[2].cpu())


def test_a_set_against_itself(solver_device):
    a = make_random_pair(4, 40)[0].to(solver_device)
    matrix = pairwise_emd(a, a)
    assert torch.equal(matrix.cpu() == 0, torch.eye(4, dtype=torch.bool))
    torch.testing.assert_close(matrix, matrix.T, rtol=0.011, atol=0)


def test_empty_sets(device):
    a = torch.zeros(3, 20, 3, device=device)
    assert pairwise_emd(a[:0], a).shape == (0, 3)
    assert pairwise_emd(a, a[:0]).shape == (3, 0)


def test_the_solver_reads_the_sets_where_they_are(monkeypatch):
    a, b = make_random_pair(400, 20)
    recorded_pairs, solve = [], matching.solve_matching

    def record_and_solve(first, second, *options, **named):
        recorded_pairs.append((first, second))
        return solve(first, second, *options, **named)

    monkeypatch.setattr(matching, "solve_matching", record_and_solve)
    pairwise_emd(a, b, tolerance=10)
    assert len(recorded_pairs) > 1
    for first, second in recorded_pairs:
        assert first.untyped_storage().data_ptr() == a.untyped_storage().data_ptr()
        assert len(first) + len(second) < 500
        assert first.is_contiguous()


@pytest.mark.usefixtures("_small_tiles")
def test_only_long_work_on_a_terminal_shows_progress(monkeypatch, capsys):
    a, b = make_random_pair(5, 20)
    monkeypatch.setattr(distances, "_PROGRESS_DELAY_SECONDS", 0)
    pairwise_emd(a, b)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(distances, "_PROGRESS_DELAY_SECONDS", 60)
    pairwise_emd(a, b)
    monkeypatch.setattr(distances, "_PROGRESS_DELAY_SECONDS", 0)
    pairwise_emd(a, b, progress=False)
    assert capsys.readouterr().err == ""
    pairwise_emd(a, b)
    assert "25/25" in capsys.readouterr().err


def test_the_metric_weighs_every_pair_alike(device):
    a, b = (x.to(device) for x in make_random_pair(5, 40))
    first, rest = emd(a[:1], b[:1, :20], squared=True), emd(a[1:], b[1:], squared=True)
    metric = EarthMoversDistance(squared=True).to(device)
    metric.update(a[:1], b[:1, :20])
    torch.testing.assert_close(metric(a[1:], b[1:]), rest.mean())
    torch.testing.assert_close(metric.compute(), torch.cat([first, rest]).mean())
    metric.reset()
    metric.update(a[:1], b[:1, :20])
    torch.testing.assert_close(metric.compute(), first[0])


def test_the_metric_serves_as_a_loss_step_after_step():
    a, b = make_random_pair(2, 30)
    expected = torch.autograd.grad(emd(a.requires_grad_(), b).mean(), a)
    metric = EarthMoversDistance()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(metric(a, b), a), expected)
    assert not metric.total.requires_grad


def test_the_metric_refuses_a_wrong_tolerance_at_once():
    with pytest.raises(ValueError, match="tolerance must be at least"):
        EarthMoversDistance(tolerance=0)


IN_A_GROUP = """
import sys, torch
from lightning_pcaug import EarthMoversDistance

rank, directory = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
metric = EarthMoversDistance()
for pair in torch.load(f"{directory}/batches.pt")[rank]:
    metric.update(*pair)
print(metric.compute().item())
torch.distributed.destroy_process_group()
"""


def test_the_metric_across_processes_with_uneven_shares(tmp_path):
    a, b = make_random_pair(6, 30)
    b[0] += 5
    torch.save([[(a[:1], b[:1])], [(a[1:4], b[1:4]), (a[4:], b[4:])]], tmp_path / "batches.pt")
    commands = [[sys.executable, "-c", IN_A_GROUP, rank, tmp_path] for rank in "01"]
    for process in [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]:
        last_word = process.communicate(timeout=120)[0].split()[-1]
        assert float(last_word) == pytest.approx(emd(a, b).mean().item())


def test_the_functions_load_neither_lightning_nor_torchmetrics():
    script = (
        "import sys; from lightning_pcaug import emd, match, pairwise_emd;"
        "assert not {'lightning', 'torchmetrics'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
