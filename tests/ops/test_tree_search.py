"""Searches that are large enough to use the k-d tree on a CPU."""

import pytest
import torch
from scipy.spatial import cKDTree

from lightning_pcaug.ops import ball_query, knn, neighbours
from lightning_pcaug.ops.neighbours import find_nearest
from tests.models import textbook


def make_integer_cloud(kind, size):
    """Return `[1, size, 3]` small integers, whose squared distances are exact in float32."""
    points = torch.randint(-60, 60, (1, size, 3)).float()
    match kind:
        case "duplicates":
            return points // 60
        case "one point":
            return points * 0
        case "line":
            return points[..., :1].repeat(1, 1, 3)
        case "plane":
            return points * torch.tensor([1, 0, 1])
        case "clusters":
            return points // 10 + 1000 * torch.randint(2, (1, size, 1))
    return points


def sort_by_distance(points, queries):
    squares = (queries[:, :, None] - points[:, None]).square().sum(3)
    return squares.argsort(dim=2, stable=True)


KINDS = ["volume", "duplicates", "one point", "line", "plane", "clusters"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "query_count"), [(131, None), (1030, None), (1101, 515)])
def test_neighbours_are_ordered_by_distance_and_then_by_index(kind, size, query_count):
    points = make_integer_cloud(kind, size)
    queries = query_count and make_integer_cloud("volume", query_count)
    expected = sort_by_distance(points, points if queries is None else queries)
    for k in 1, 3, 16, 70:
        assert torch.equal(knn(points, k, queries), expected[..., :k])


@pytest.mark.parametrize("channel_count", [1, 2, 3])
@pytest.mark.parametrize("k", [1, 20, 256])
def test_the_result_does_not_depend_on_the_number_of_queries(channel_count, k):
    points = torch.randint(300, (3, 1100, channel_count)) * 0.01  # Rounding decides many ties.
    assert torch.equal(knn(points, k)[:, :50], knn(points, k, points[:, :50]))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_a_large_cloud_agrees_with_scipy(thread_count):
    points = torch.randn(30_001, 3) * torch.tensor([50, 50, 1])
    points[::1000] *= 1e4
    original_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        index = knn(points[None], 8)[0]
    finally:
        torch.set_num_threads(original_count)
    expected, _ = cKDTree(points.numpy()).query(points.numpy(), 8)
    distances = (points.double()[index] - points[:, None]).norm(dim=2)
    torch.testing.assert_close(distances, torch.from_numpy(expected), rtol=1e-6, atol=0)


def test_duplicates_keep_their_order_when_subnormals_are_flushed():
    torch.set_flush_denormal(True)
    try:
        index = knn(torch.zeros(1, 200, 3), 4)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(index, torch.arange(4).expand(1, 200, 4))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("size", "k"), [(100, 1), (1600, 1), (1600, 9)])
def test_non_finite_points_do_not_affect_the_others(value, size, k):
    points = torch.rand(2, size, 3)
    points[0, 1::2, 1] = points[1] = value
    index = find_nearest(points, k)
    assert torch.equal(index[:1, ::2], 2 * knn(points[:1, ::2], k))
    assert 0 <= index.min() <= index.max() < size


@pytest.mark.parametrize("radius", [0, 3, 12])
def test_ball_query_on_a_large_cloud_takes_the_first_inside(radius):
    points = make_integer_cloud("volume", 6000)
    centres = torch.cat([points[:, :300], make_integer_cloud("volume", 300)], 1)
    index = ball_query(points, centres, radius, 16)
    chunks = [ball_query(points, chunk, radius, 16) for chunk in centres.split(100, 1)]
    assert torch.equal(index, torch.cat(chunks, 1))
    assert torch.equal(index[:, :50], textbook.ball_query(points, centres[:, :50], radius, 16))


def test_float64_queries_are_searched_in_chunks(monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_DISTANCE_COUNT", 700)
    points = torch.rand(2, 50, 3, dtype=torch.float64)
    assert torch.equal(knn(points, 5), sort_by_distance(points, points)[..., :5])
