import os
import signal
import threading
import time

import pytest
import torch
from torch.nn import functional as F

from lightning_pcaug.ops import ball_query, farthest_point_sample, gather_points, knn
from lightning_pcaug.ops.neighbours import find_nearest
from tests.models import textbook


def compute_exact_distances(points, queries):
    return (queries.double()[:, :, None] - points.double()[:, None]).norm(dim=3)


def assert_nearest(index, points, k, queries=None, tolerance=1e-4):
    distances = compute_exact_distances(points, points if queries is None else queries)
    assert (index.sort().values.diff() > 0).all()
    expected = distances.sort().values[..., :k]
    torch.testing.assert_close(distances.gather(2, index), expected, rtol=1e-6, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("size", "channels", "k"),
    [(1, 3, 5), (7, 1, 7), (65, 3, 20), (300, 67, 20), (1025, 3, 1), (500, 6, 130), (200, 3, 200)],
)
def test_knn_finds_the_nearest_in_order(backend, dtype, size, channels, k):
    points, queries = (torch.randn(2, n, channels, dtype=dtype, device=backend) for n in (size, 19))
    assert_nearest(knn(points, k, queries), points, k, queries)


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize(("size", "k"), [(70, 5), (200, 32), (150, 33), (260, 64), (300, 128)])
def test_small_knn_among_the_points_themselves(tiles, size, k, channels):
    points = torch.randn(1, size, channels, device=tiles)
    assert_nearest(knn(points, k), points, k)


@pytest.mark.parametrize("channels", [3, 5])
@pytest.mark.parametrize("order", ["approaching", "receding", "every scale"])
def test_knn_in_any_order(backend, order, channels):
    lengths = torch.logspace(-18, 0, 700) if order == "every scale" else torch.linspace(0, 1, 700)
    lengths = lengths if order == "receding" else lengths.flip(0)
    points = lengths.to(backend)[None, :, None].repeat(1, 1, channels)
    assert_nearest(knn(points, 20, points[:, ::99]), points, 20, points[:, ::99], 2e-3)


@pytest.mark.parametrize("channels", [3, 6, 40])
@pytest.mark.parametrize("scene", ["two objects", "an outlier first", "an outlier later"])
@pytest.mark.parametrize(("size", "k"), [(160, 10), (600, 260)])
def test_knn_on_wide_scenes(backend, scene, channels, size, k):
    points = torch.rand(1, size, channels, device=backend)
    if scene == "two objects":
        points[:, ::2] += 1000
    else:
        points[:, 0 if "first" in scene else 77] = 1e6
    assert_nearest(knn(points, k), points, k)


@pytest.mark.parametrize("channels", [3, 6])
def test_a_layers_search_passes_over_a_point_that_is_not_finite(backend, channels):
    points = torch.rand(1, 100, channels, device=backend)
    spoiled = torch.cat([points, points[:, :1] * torch.nan], 1).roll(1, 1)
    assert_nearest(find_nearest(spoiled, 10)[:, 1:] - 1, points, 10)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_knn_names_a_point_that_is_not_finite(bad):
    good, spoiled = torch.rand(2, 2, 9, 3)
    spoiled[1, 4, 2] = bad
    with pytest.raises(ValueError, match=rf"points\[1, 4, 2\] is {bad}"):
        knn(spoiled, 2)
    with pytest.raises(ValueError, match=rf"queries\[1, 4, 2\] is {bad}"):
        knn(good, 2, spoiled)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
@pytest.mark.parametrize("channels", [3, 8])
def test_nothing_to_search_for(backend, shape, channels):
    points = torch.randn(shape[0], 9, channels, device=backend)
    assert knn(points, 2, points[:, : shape[1]]).shape == (*shape, 2)
    assert ball_query(points, points[:, : shape[1]], 1, 2).shape == (*shape, 2)


@pytest.mark.cuda
@pytest.mark.parametrize("channels", [3, 64, 128])
def test_knn_at_training_size_stores_no_distances(channels):
    points = torch.randn(24, 1024, channels, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before, index = torch.cuda.memory_allocated(), knn(points, 20)
    assert torch.cuda.max_memory_allocated() - before < 24 * 1024**2
    assert_nearest(index[::8], points[::8], 20)


@pytest.mark.parametrize("channels", [3, 9])
def test_knn_is_unmoved_by_an_offset_and_by_autocast(backend, channels):
    points = (torch.randn(2, 200, channels, device=backend) * 256).round() / 256
    with torch.autocast(backend.type, torch.bfloat16):
        index = knn(points + 1000, 10)
    assert torch.equal(index[..., 0], torch.arange(200, device=backend).expand(2, -1))
    assert_nearest(index, points, 10)


@pytest.mark.parametrize("channels", [3, 6])
@pytest.mark.parametrize("kinds", [1, 3, 40])
def test_knn_gives_distinct_neighbours_among_ties(backend, kinds, channels):
    points = torch.randn(1, kinds, channels, device=backend).repeat(1, 400 // kinds, 1)
    assert_nearest(knn(points, 20, points[:, :70]), points, 20, points[:, :70], 1e-6)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_points_give_indices_in_range(backend, bad):
    points = torch.randn(2, 70, 3, device=backend)
    points[0, 5] = points[1] = bad
    for index in (
        find_nearest(points, 9),
        find_nearest(points.repeat(1, 1, 2), 9),
        ball_query(points, points, 0.5, 9),
        farthest_point_sample(points, 70),
    ):
        assert 0 <= index.min() <= index.max() < 70


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("size", "radius", "k"), [(1, 1, 4), (100, 0.3, 8), (333, 0.1, 32), (50, 9, 99)]
)
def test_small_ball_query_takes_the_first_inside(backend, dtype, size, radius, k):
    points = torch.rand(3, size, 3, device=backend, dtype=dtype)
    expected = textbook.ball_query(points.double(), points[:, ::3].double(), radius, k)
    assert torch.equal(ball_query(points, points[:, ::3], radius, k), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_empty_ball_holds_the_nearest_point(backend, dtype):
    points = torch.rand(2, 40, 3, device=backend, dtype=dtype)
    centres = points[:, :5] + 3
    closest = compute_exact_distances(points, centres).argmin(2, keepdim=True)
    assert torch.equal(ball_query(points, centres, 0.1, 4), closest.expand(-1, -1, 4))


@pytest.fixture
def sample(backend):
    return lambda points, count: farthest_point_sample(points.to(backend), count).cpu()


@pytest.mark.parametrize(("size", "count"), [(1, 1), (17, 17), (200, 50), (2500, 40), (9000, 6)])
def test_farthest_point_sample_equals_the_plain_loop(sample, size, count):
    points = torch.randn(3, size, 3)
    assert torch.equal(sample(points, count), textbook.farthest_point_sample(points, count))


@pytest.mark.parametrize("stray", [False, True])
def test_survey_coordinates_are_sampled_as_at_the_origin(sample, stray):
    site = torch.tensor([5e5, 5e6, 300], dtype=torch.float64)
    points = torch.rand(2, 300, 3, dtype=torch.float64) + site
    if stray:
        points[:, 0] = 0
    picked, exact = sample(points, 40), textbook.farthest_point_sample(points, 40)
    if stray:  # seen from so far, float32 cannot tell which point is the farthest
        picked, exact = (torch.pdist(points[0, index[0]]).min() for index in (picked, exact))
    torch.testing.assert_close(picked, exact, rtol=0.15 * stray, atol=0)


@pytest.mark.parametrize(
    "search",
    [
        lambda x: knn(F.normalize(x[..., :3], dim=2), 20, 0 * x[..., :3]),  # No box is pruned.
        lambda x: knn(x, 20),
        lambda x: ball_query(F.normalize(x[..., :3], dim=2), 0 * x, 0, 20),
        lambda x: farthest_point_sample(x, x.shape[1]),
    ],
    ids=["knn", "knn of features", "ball query", "sampling"],
)
def test_ctrl_c_ends_a_long_search(search):
    points = torch.rand(1, 1_000_000, 4)  # minutes of work
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer, start = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)), time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            search(points)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - start < 20


def test_repeated_points_are_not_sampled_twice(sample):
    assert sample(torch.ones(1, 70, 3), 70).tolist() == [list(range(70))]


def test_sampling_starts_where_asked_and_is_clamped(backend):
    points, start = torch.randn(2, 9, 6, device=backend), torch.tensor([4, -1], device=backend)
    index = farthest_point_sample(points, 100, start)
    assert index.shape == (2, 9)
    assert index[:, 0].tolist() == [4, 8]


def test_gather_points_equals_indexing(device):
    values = torch.randn(3, 10, 4, device=device)
    index = torch.randint(10, (3, 5, 2), device=device)
    assert torch.equal(gather_points(values, index), textbook.gather_rows(values, index))


@pytest.mark.parametrize("outside", [10, -1])
@pytest.mark.parametrize("cloud", [0, 1, 2])
def test_gather_points_never_reaches_into_another_cloud(cloud, outside):
    index = torch.zeros(3, 5, dtype=torch.int32)
    index[cloud, 2] = outside
    with pytest.raises(RuntimeError, match=f"index {outside} is out of bounds .* size 10"):
        gather_points(torch.randn(3, 10, 4), index)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: knn(x, 0), "k must be at least 1"),
        (lambda x: knn(x, 2, x[:1]), r"\[2, 9, 3\] and \[1, 9, 3\]"),
        (lambda x: knn(x[0], 2), "expected points"),
        (lambda x: gather_points(x, torch.tensor([[0]])), r"index must be \[2, ...\] integers"),
        (lambda x: gather_points(x, x), "integers, got torch.float32"),
        (lambda x: ball_query(x, x, -1, 2), "radius must be at least 0"),
        (lambda x: ball_query(x, x[..., :2], 1, 2), "expected points"),
        (lambda x: farthest_point_sample(x, 0), "count must be at least 1"),
        (lambda x: farthest_point_sample(x, 2, torch.zeros(3)), "one index per cloud"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 9, 3))
