"""Each fast layer against its textbook reference in float64."""

import copy
import math

import pytest
import torch
from torch import nn

from lightning_pcaug.models import EdgeConv, Pointwise, PooledPointwise, SetAbstraction, pointwise
from lightning_pcaug.models.rscnn import RelationShapeConv
from lightning_pcaug.modes import disable_running_stats
from lightning_pcaug.ops import products
from tests import shim
from tests.models import textbook

SCALES = [(0.4, 8, [16, 24]), (0.9, 5, [8, 12, 20])]
# name: (fast, reference, how to call the fast one, how to call the reference)
LAYERS = {
    "pointwise": (
        lambda: Pointwise(7, 40, 0.2),
        lambda: textbook.Unit(7, 40, 1, 0.2),
        lambda layer, x: layer(x),
        lambda reference, x: reference(x.mT).mT,
    ),
    "pooled": (
        lambda: PooledPointwise(7, 70),
        lambda: textbook.Unit(7, 70),
        lambda layer, x: layer(x),
        lambda reference, x: reference(x.mT).amax(2),
    ),
    "edgeconv": (
        lambda: EdgeConv(7, 35, k=6),
        lambda: textbook.EdgeConv(7, 35, k=6),
        lambda layer, x: layer(x),
        lambda reference, x: reference(x.mT).mT,
    ),
    "abstraction": (
        lambda: SetAbstraction(20, SCALES, 4),
        lambda: textbook.SetAbstraction(20, SCALES, 4),
        *[lambda layer, x: layer(x[..., :3], x[..., 3:])[1]] * 2,
    ),
    "abstraction of xyz": (
        lambda: SetAbstraction(20, SCALES),
        lambda: textbook.SetAbstraction(20, SCALES),
        *[lambda layer, x: layer(x[..., :3])[1]] * 2,
    ),
    "relation": (
        lambda: RelationShapeConv(20, 0.4, 9, 4, 16, 24),
        lambda: textbook.RelationShapeConv(20, 0.4, 9, 4, 16, 24),
        *[lambda layer, x: layer(x[..., :3], x[..., 3:])[1]] * 2,
    ),
}


def find_norms(network):
    return [
        module
        for module in network.modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
    ]


def randomize_norms(network):
    """Randomize the parameters and statistics of each norm; half of the scales are negative."""
    for norm in find_norms(network):
        if not norm.affine:
            continue
        norm.weight.data.uniform_(0.5, 1.5).mul_(torch.randn_like(norm.weight).sign())
        norm.bias.data.normal_(0, 0.3)
        norm.running_mean.normal_(0, 0.1)
        norm.running_var.uniform_(0.5, 1.5)
    return network


def assert_near(actual, expected, tolerance, name=""):
    error = (actual.double() - expected.reshape(actual.shape)).norm() / (
        expected.norm() + 0.02 * expected.numel() ** 0.5
    )
    assert error < tolerance, name


class Pair:
    def __init__(self, name, device):
        build_fast, build_reference, self.call_fast, self.call_reference = LAYERS[name]
        self.fast = randomize_norms(build_fast()).to(device)
        self.reference = textbook.copy_weights(self.fast, build_reference()).to(
            device, torch.float64
        )
        self.x = torch.rand(4, 90, 7).to(device)

    def configure(self, change):
        for norm in find_norms(self.fast) + find_norms(self.reference):
            change(norm)

    def compare(self, tolerance=1e-3, gradients=True):
        x, x_float64 = self.x.clone().requires_grad_(), self.x.double().requires_grad_()
        actual = self.call_fast(self.fast, x)
        expected = self.call_reference(self.reference, x_float64)
        assert torch.equal(x, self.x)
        assert_near(actual, expected, tolerance / 10)
        upstream = torch.randn(actual.shape).to(actual.device)
        actual.backward(upstream.to(actual.dtype))
        expected.backward(upstream.double())
        for name, buffer in self.fast.named_buffers():
            assert_near(buffer, self.reference.get_buffer(name).double(), tolerance / 10, name)
        if gradients:
            assert_near(x.grad, x_float64.grad, tolerance)
            largest = max(parameter.grad.norm() for parameter in self.reference.parameters())
            for name, parameter in self.fast.named_parameters():
                expected = self.reference.get_parameter(name).grad
                if expected.norm() < 1e-9:  # a bias under batch statistics: only rounding is left
                    assert parameter.grad.norm() < tolerance * largest / 10, name
                else:
                    assert_near(parameter.grad, expected, tolerance, name)
        return x.grad, x_float64.grad


@pytest.fixture(params=["cpu, as for large inputs", "cpu, as for small inputs", *shim.GPUS])
def device(request, monkeypatch):
    if "large" in request.param:
        monkeypatch.setattr(pointwise, "CACHE_VALUE_COUNT", 0)
        monkeypatch.setattr(products, "WIDTH_LIMITS", products.WidthLimits(*[math.inf] * 6))
    return shim.choose_device(request.param, monkeypatch)


@pytest.fixture(params=LAYERS)
def pair(request, device):
    return Pair(request.param, device)


def test_training(pair):
    pair.compare()


def test_frozen_norms(pair):
    pair.configure(nn.Module.eval)
    pair.compare()


@pytest.mark.parametrize("autocast", [False, True])
def test_evaluation(pair, device, autocast):
    expected = pair.call_reference(pair.reference.eval(), pair.x.double())
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, autocast):
        actual = pair.call_fast(pair.fast.eval(), pair.x)
    assert_near(actual, expected, 0.05 if autocast else 1e-4)


def test_cumulative_running_statistics(pair):
    pair.configure(lambda norm: setattr(norm, "momentum", None))
    pair.compare()
    pair.x = pair.x * 0.9
    pair.compare()


def test_running_statistics_can_be_disabled(pair):
    before = copy.deepcopy(pair.fast.state_dict())
    with disable_running_stats(pair.fast), disable_running_stats(pair.reference):
        pair.compare()
    torch.testing.assert_close(pair.fast.state_dict(), before, rtol=0, atol=0)


def test_float64(pair):
    pair.fast.double()
    pair.x = pair.x.double().detach()
    x = pair.x.clone()
    torch.testing.assert_close(
        pair.call_fast(pair.fast, x), pair.call_reference(pair.reference, x), rtol=0, atol=1e-9
    )


def test_a_large_mean_relative_to_the_standard_deviation(pair):
    pair.x = pair.x + 100
    pair.compare(tolerance=6e-2)


@pytest.mark.parametrize("pooled", [False, True])
def test_nearly_collinear_channels(device, pooled):
    x = 100 * torch.randn(4, 100, 1) * torch.randn(16) + 0.01 * torch.randn(4, 100, 16)
    fast = (PooledPointwise if pooled else Pointwise)(16, 300).to(device)
    x, upstream = x.to(device), torch.randn(4, 1 if pooled else 100, 300).to(device)
    (fast(x).view(upstream.shape) * upstream).sum().backward()
    gradients = []
    for dtype in (torch.float32, torch.float64):
        reference = textbook.copy_weights(fast, textbook.Unit(16, 300)).to(device, dtype)
        y = reference(x.mT.to(dtype)).mT
        ((y.amax(1, keepdim=True) if pooled else y) * upstream).sum().backward()
        gradients.append(reference.linear.weight.grad[..., 0])
    float32_gradient, exact = gradients
    fast_error, reference_error = (
        (actual - exact).norm() / exact.norm()
        for actual in (fast.linear.weight.grad, float32_gradient)
    )
    assert fast_error < max(5 * reference_error, 5e-3 if x.is_cpu else 2e-2)


@pytest.mark.parametrize("change", [torch.nan, 1e6])
def test_clouds_are_independent_in_evaluation(pair, change):
    pair.fast.eval()
    before = pair.call_fast(pair.fast, pair.x)
    pair.x[0] += change
    assert torch.equal(pair.call_fast(pair.fast, pair.x)[1:], before[1:])


@pytest.mark.parametrize("training", [True, False])
def test_torch_is_used_for_widths_where_the_kernels_are_slower(monkeypatch, training):
    monkeypatch.setattr(products, "WIDTH_LIMITS", products.WidthLimits(*[0] * 6))
    monkeypatch.delattr(products, "launch")
    for name in LAYERS:
        pair = Pair(name, "cpu")
        pair.configure(lambda norm: norm.train(training))
        pair.compare()


def test_zero_scales_and_tied_points(pair):
    pair.configure(lambda norm: norm.weight.data[::3].zero_())
    pair.x = pair.x[:, :45].repeat(1, 2, 1)
    actual, expected = pair.compare(gradients=False)
    # However a tie is broken, the two copies of a point have the same total gradient.
    assert_near(sum(actual.chunk(2, 1)), sum(expected.chunk(2, 1)), 1e-3)


def test_bfloat16_autocast(pair, device):
    x = pair.x.clone().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        actual = pair.call_fast(pair.fast, x)
    actual.float().square().sum().backward()
    assert_near(actual, pair.call_reference(pair.reference, pair.x.double()), 0.05)
    assert all(p.grad.isfinite().all() for p in [x, *pair.fast.parameters()])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_layer_cast_to_16_bits(pair, dtype, training):
    pair.fast.to(dtype).train(training)
    textbook.copy_weights(pair.fast, pair.reference.train(training))
    x = pair.x.to(dtype).requires_grad_()
    actual = pair.call_fast(pair.fast, x)
    actual.float().square().mean().backward()
    assert actual.dtype == dtype
    assert_near(actual, pair.call_reference(pair.reference, x.double()), 0.05)
    assert all(p.grad.isfinite().all() for p in [x, *pair.fast.parameters()])
    for name, buffer in pair.fast.named_buffers():
        assert_near(buffer, pair.reference.get_buffer(name).double(), 0.02, name)


def test_torch_compile(pair):
    torch._dynamo.reset()
    eager = pair.call_fast
    pair.call_fast = torch.compile(eager, backend="aot_eager", fullgraph=True)
    pair.compare()


def test_converted_norms_are_called(pair):
    pair.fast = nn.SyncBatchNorm.convert_sync_batchnorm(pair.fast)
    called = set()
    for norm in find_norms(pair.fast):
        norm.register_forward_hook(lambda module, *_: called.add(module))
    pair.compare()
    assert called == set(find_norms(pair.fast))


def test_edgeconv_takes_given_neighbours_and_checks_them():
    pair = Pair("edgeconv", "cpu")
    neighbours = torch.randint(90, (4, 90, 3))
    assert_near(
        pair.fast(pair.x, neighbours),
        pair.reference(pair.x.double().mT, neighbours).mT.contiguous(),
        1e-4,
    )
    with pytest.raises(IndexError):
        pair.fast(pair.x, neighbours + 90)


@pytest.mark.parametrize("layer", [Pointwise(5, 8), PooledPointwise(5, 8), EdgeConv(5, 8)])
def test_a_wrong_width_is_an_error(layer):
    with pytest.raises(ValueError, match=r"5\], got \[2, 300, 4\]"):
        layer(torch.zeros(2, 300, 4))


def test_an_empty_batch(pair):
    pair.fast.eval()
    assert (
        pair.call_fast(pair.fast, pair.x[:0]).shape == pair.call_fast(pair.fast, pair.x)[:0].shape
    )
