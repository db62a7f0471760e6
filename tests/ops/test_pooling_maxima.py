"""The maxima over edges against plain torch in float64, values and gradients."""

import pytest
import torch

from lightning_pcaug.ops.edge_maxima import compute_max_activated_product, compute_max_difference
from lightning_pcaug.ops.edges import Edges
from tests.models.textbook import gather_rows
from tests.ops.test_pooling import assert_same_function


@pytest.fixture(params=[1, 2], autouse=True)
def _set_thread_count(request):
    previous = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(previous)


@pytest.mark.parametrize(("k", "channel_count"), [(2, 1), (7, 16), (12, 75), (300, 9)])
def test_cpu_max_of_differences(k, channel_count):
    neighbours = torch.randint(30, (3, 17, k))
    assert_same_function(
        lambda source: compute_max_difference(source, neighbours),
        lambda source: (
            gather_rows(source, neighbours).max(2).values - gather_rows(source, neighbours[..., 0])
        ),
        torch.randn(3, 30, channel_count),
    )


@pytest.mark.parametrize(
    ("k", "channel_count", "output_count"), [(1, 1, 1), (7, 16, 32), (12, 21, 75), (33, 8, 130)]
)
def test_cpu_max_of_activated_products(k, channel_count, output_count):
    def run_kernel(source, own, weight):
        return compute_max_activated_product(Edges(source, neighbours, own=own), weight)

    def run_reference(source, own, weight):
        return ((gather_rows(source, neighbours) + own[:, :, None]).relu() @ weight.T).max(2).values

    neighbours = torch.randint(30, (3, 17, k))
    shapes = (3, 30, channel_count), (3, 17, channel_count), (output_count, channel_count)
    assert_same_function(run_kernel, run_reference, *map(torch.randn, shapes))


def test_cpu_maxima_keep_a_nan_to_the_centres_that_read_it():
    source, neighbours = torch.randn(1, 4, 8), torch.tensor([[[0, 1, 2], [0, 2, 3]]])
    source[0, 1] = torch.nan
    edges = Edges(source, neighbours, own=torch.randn(1, 2, 8))
    products = compute_max_activated_product(edges, torch.randn(5, 8))
    for maxima in (compute_max_difference(source, neighbours), products):
        assert maxima[0, 0].isnan().all()
        assert maxima[0, 1].isfinite().all()
