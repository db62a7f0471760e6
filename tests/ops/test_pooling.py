"""The fused products and edge pooling against plain torch in float64, values and gradients."""

import pytest
import torch
from torch.nn import functional as F

from lightning_pcaug.ops import edges, norms, products
from lightning_pcaug.ops.pooled import pool_products


def assert_same_function(run_kernel, run_reference, *inputs):
    results = []
    for function, dtype in ((run_kernel, torch.float32), (run_reference, torch.float64)):
        leaves = [x.to(dtype).requires_grad_() for x in map(torch.detach, inputs)]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        rng = torch.Generator().manual_seed(1)
        loss = sum((y * torch.randn(y.shape, generator=rng).to(y)).sum() for y in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, leaves)])
    for got, expected in zip(*results, strict=True):
        scale = expected.abs().max().item()
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=2e-5 * scale)


SHAPES = [(1, 1, 1), (5, 3, 64), (130, 67, 17), (700, 128, 131), (257, 10, 200)]


@pytest.mark.parametrize("slope", [0.0, 0.2, 1.0])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_cpu_affine(rows, inputs, outputs, slope):
    assert_same_function(
        lambda *x: products.apply_linear(*x, slope),
        lambda *x: F.leaky_relu(F.linear(*x), slope),
        torch.randn(inputs, rows).T,
        torch.randn(outputs, inputs),
        torch.randn(outputs),
    )


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (130, 67), (3000, 128)])
def test_cpu_moments(rows, columns, offset):
    def run_reference(x, weight):
        return F.linear(x, weight).mean(0), F.linear(x, weight).var(0, correction=0)

    x, weight = torch.randn(rows, columns) + offset, torch.randn(9, columns)
    variance = products.compute_moments(x, weight)[1].double()
    torch.testing.assert_close(
        variance, run_reference(x.double(), weight.double())[1], rtol=1e-4, atol=0
    )
    if not offset:
        assert_same_function(products.compute_moments, run_reference, x, weight)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_cpu_max_of_products(rows, inputs, outputs):
    x, weight = torch.randn(3, rows, inputs), torch.randn(outputs, inputs)
    assert_same_function(products.compute_max_product, lambda *x: F.linear(*x).amax(1), x, weight)


def test_cpu_pooling_shows_nan():
    x = torch.randn(2, 200, 5)
    x[1, 77, 2] = torch.nan
    assert products.compute_max_product(x, torch.randn(4, 5)).isnan().all(1).tolist() == [
        False,
        True,
    ]
    pooled = edges.Edges(x, torch.arange(200).expand(2, 1, -1)).pool(torch.ones(5))[0]
    assert pooled.isnan().nonzero().tolist() == [[1, 0, 2]]


def pool_with_torch(values, sign, axis, statistics=True):
    extreme, rows = (values * sign).amax(axis) * sign, values.flatten(0, -2)
    return (extreme, rows.mean(0), rows.var(0, correction=0))[: 3 if statistics else 1]


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [
        ((2, 1), 1),
        ((3, 5, 3), 64),
        ((1, 130, 67), 17),
        ((2, 9, 20, 8), 131),
        ((1, 300, 132), 5),
        ((2, 9, 4), 1030),
    ],
)
def test_small_pooled_product(tiles, shape, outputs, statistics):
    x = torch.randn(shape, device=tiles) + 1
    weight = torch.randn(shape[-1], outputs, device=tiles).T
    sign = torch.randn(outputs, device=tiles).sign()
    assert_same_function(
        lambda *x: pool_products(*x, sign, statistics)[: 3 if statistics else 1],
        lambda *x: pool_with_torch(F.linear(*x), sign, -2, statistics),
        x,
        weight,
    )


@pytest.mark.parametrize(("shape", "outputs"), [((3, 45, 20), 70), ((1, 140, 72), 9)])
def test_small_pooled_product_on_tensor_cores(gpu, shape, outputs):
    # Tensor cores read all of a bfloat16, so nothing but the sums' rounding may differ.
    x, weight = torch.randn(shape, device=gpu), torch.randn(outputs, shape[-1], device=gpu)
    x, weight, sign = x.bfloat16(), weight.bfloat16(), torch.randn(outputs, device=gpu).sign()
    expected = pool_with_torch(F.linear(x.double(), weight.double()), sign, 1)[0]
    got = pool_products(x, weight, sign, False)[0]
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=1e-4)


def test_small_variances_among_large_ones(tiles):
    x = 100 * torch.randn(2, 300, 1, device=tiles) + 0.01 * torch.randn(2, 300, 8, device=tiles)
    weight = torch.randn(6, 8, device=tiles)
    weight[::2] -= weight[::2].mean(1, keepdim=True)
    expected = F.linear(x.double(), weight.double()).var((0, 1), correction=0)
    variance = pool_products(x, weight, weight[:, 0])[2]
    torch.testing.assert_close(variance.double(), expected, rtol=1e-3, atol=0)


def test_the_pooled_product_shows_nan(gpu):
    x, weight = torch.randn(2, 200, 4, device=gpu), torch.randn(3, 4, device=gpu)
    x[1, 77, 2] = torch.nan
    extreme = pool_products(x, weight, weight[:, 0], False)[0]
    assert extreme.isnan().tolist() == [[False] * 3, [True] * 3]


def test_the_pooled_product_takes_views_at_any_address(gpu):
    values = torch.randn(97, device=gpu)
    x, weight = values[1:81].view(2, 10, 4), values[81:].view(4, 4)
    extreme = pool_products(x, weight, torch.ones(4, device=gpu), False)[0]
    torch.testing.assert_close(extreme, F.linear(x, weight).amax(1))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("shape", [(4, 1), (24, 40), (3, 200, 35), (1500, 8)])
def test_small_norm_and_activation(backend, shape, given):
    def run_kernel(x, weight, bias, mean=None, variance=None):
        return norms.Normalise.apply(x, weight, bias, mean, variance, None, 1e-5, 0.2, None)

    def run_reference(x, weight, bias, *statistics):
        rows = x.flatten(0, -2)
        mean, variance = statistics or (rows.mean(0), rows.var(0, correction=0))
        return F.leaky_relu((x - mean) * (variance + 1e-5).rsqrt() * weight + bias, 0.2)

    x, channels = torch.randn(shape, device=backend) + 5, torch.randn(4, shape[-1], device=backend)
    channels[3] = channels[3].exp()
    assert_same_function(run_kernel, run_reference, x, *channels[: 4 if given else 2])


@pytest.mark.parametrize("channels", [7, 8])
def test_a_norm_in_bfloat16_rounds_only_its_results(gpu, channels):
    x, upstream = torch.randn(2, 300, channels, device=gpu).bfloat16()
    results = []
    for rows in (x.clone().requires_grad_(), x.float().requires_grad_()):
        y = norms.Normalise.apply(rows, *x[:2].float(), None, None, None, 1e-5, 0.2, None)
        results.append((y, *torch.autograd.grad(y, rows, upstream.to(y))))
    torch.testing.assert_close(
        results[0], [x.bfloat16() for x in results[1]], rtol=2**-7, atol=1e-6
    )


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("parts", [("own",), ("weight",), (), ("own", "weight")])
@pytest.mark.parametrize(
    ("centres", "k", "channels"), [(1, 2, 1), (9, 5, 35), (150, 3, 16), (4, 6, 300)]
)
def test_edge_pooling(backend, parts, centres, k, channels, statistics):
    with backend:
        source, index = torch.randn(2, 11, channels), torch.randint(11, (2, centres, k))
        extra = {
            "own": torch.randn(2, centres, channels),
            "weight": torch.randn(2, centres, k, channels),
        }
        sign = torch.randn(channels).sign()

    def build_edges(source, *others):
        return edges.Edges(source, index, **dict(zip(parts, others, strict=True)))

    assert_same_function(
        lambda *x: build_edges(*x).pool(sign, statistics)[: 3 if statistics else 1],
        lambda *x: pool_with_torch(build_edges(*x).values(), sign, 2, statistics),
        source,
        *map(extra.get, parts),
    )
