import copy

import pytest
import torch
from torch import nn

from lightning_pcaug import PointCutMix, PointMixup, models
from lightning_pcaug.augment import saliency
from lightning_pcaug.models.radii import fix_radii
from tests.models import textbook, textbook_pointnext
from tests.models.test_layers import assert_near, randomize_norms

PARAMETER_COUNTS = {
    "PointNet": 3_480_049,
    "PointNet2": 1_475_688,
    "DGCNN": 1_809_576,
    "RSCNN": 1_289_473,
    "PointNeXt": 1_373_512,
}
CLASSIFIERS = [*PARAMETER_COUNTS, "DeLA"]
GENERATORS = [models.PointAugmentGenerator, models.EdgeConvGenerator]
SMALL_DELA = {"widths": [16, 24, 36], "depths": [1, 2, 0], "k": 7, "position_widths": [16]}


def build_network(name, *arguments, **options):
    """Build a network at its published size, or a small DeLA, which has the fused kernels."""
    size = SMALL_DELA | {"drop_path": 0} if name.startswith("DeLA") else {}
    return getattr(models, name)(*arguments, **size | options)


def randomize_weights(network):
    for parameter in network.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    return randomize_norms(network)


def compare(fast, reference, points, call):
    compare_in_one_precision(
        copy.deepcopy(fast).double(), reference, points.double(), call, 1e-6, 1e-5
    )
    # A maximum that float32 gives to another point moves some gradient, in the reference too.
    compare_in_one_precision(fast, reference, points, call, 1e-4 if points.is_cpu else 1e-3, 5e-2)


def compare_in_one_precision(fast, reference, points, call, value_tolerance, gradient_tolerance):
    reference.zero_grad()
    reference = textbook.copy_weights(fast, reference).to(points.device, torch.float64)
    gradients = []
    for network, x in ((fast.to(points.device), points), (reference, points.double())):
        x = x.clone().requires_grad_()
        output = call(network, x)
        output.sin().sum().backward()
        gradients.append(
            (
                output,
                x.grad,
                torch.cat([p.grad.flatten() for _, p in sorted(network.named_parameters())]),
            )
        )
    tolerances = value_tolerance, gradient_tolerance, gradient_tolerance
    for actual, expected, tolerance in zip(*gradients, tolerances, strict=True):
        assert_near(actual, expected, tolerance)
    for name, buffer in fast.named_buffers():
        assert_near(buffer, reference.get_buffer(name).double(), value_tolerance, name)


@pytest.mark.parametrize(("name", "count"), PARAMETER_COUNTS.items())
def test_parameter_counts_match_the_papers(name, count):
    assert sum(parameter.numel() for parameter in getattr(models, name)(40).parameters()) == count


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PointNet", {}),
        ("DGCNN", {}),
        ("PointNet2", {"centres": (48, 40)}),
        ("PointNet2", {"centres": (16, 8), "multi_scale": True}),
        ("RSCNN", {"centres": (48, 40)}),
        ("PointNeXt", {}),
        ("PointNeXt", {"height": True}),
    ],
)
def test_classifiers_equal_their_references(device, name, options):
    def call(network, x):
        logits, features, regulariser = network.predict(x)
        return torch.cat([logits + 100 * regulariser, features], 1)

    references = textbook_pointnext if name == "PointNeXt" else textbook
    fast, reference = (
        getattr(namespace, name)(5, dropout=0, **options) for namespace in (models, references)
    )
    fix_radii(fast, 1024)  # the references have the published radii
    points = (torch.rand(8, 64, 3) * torch.rand(8, 1, 3)).to(device)
    compare(randomize_weights(fast), reference, points, call)


def test_a_narrow_dgcnn_equals_its_reference(device):
    widths = {"widths": [32, 32, 64], "embedding": 384, "head_widths": [256]}
    fast = models.DGCNN(5, dropout=0, k=10, mean_pooling=False, **widths)
    points = (torch.rand(8, 64, 3) * torch.rand(8, 1, 3)).to(device)
    compare(randomize_weights(fast), textbook.SmallDGCNN(5), points, nn.Module.__call__)
    with pytest.raises(ValueError, match="widths needs 1 or more"):
        models.DGCNN(widths=[])


@pytest.mark.parametrize("generator_class", GENERATORS)
def test_generators_equal_their_references(device, generator_class):
    def call(network, x):
        return 10 * (network(x, torch.Generator().manual_seed(0), (True, True)) - x)

    reference = textbook.Generator(generator_class is models.EdgeConvGenerator)
    compare(
        randomize_weights(generator_class()),
        reference,
        (torch.randn(6, 50, 3) * torch.rand(6, 1, 3)).to(device),
        call,
    )


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("size", [1, 5, 300])
def test_any_size_with_normals_and_deterministic_evaluation(device, name, size):
    network = build_network(name, 7, in_channels=6).to(device)
    points = torch.rand(2, size, 6, device=device)
    assert network(points).shape == (2, 7)
    network.eval()
    assert torch.equal(network(points), network(points))
    torch.testing.assert_close(network(points[:1]), network(points)[:1], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_one_cloud_does_not_affect_the_logits_of_another(device, name):
    network = randomize_weights(build_network(name, 7)).to(device).eval()
    points = torch.rand(4, 70, 3)
    before = network(points.to(device))
    points[0, 5, 1] = torch.nan
    points[1] += 1e6
    after = network(points.to(device))
    assert torch.equal(after[2:], before[2:])


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_an_empty_batch_has_no_logits(device, name):
    network = build_network(name, 7).to(device).eval()
    assert network(torch.zeros(0, 50, 3, device=device)).shape == (0, 7)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_saliency_in_deterministic_mode(device, name, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    network = randomize_weights(build_network(name, 5, dropout=0)).to(device)
    points, labels = torch.rand(4, 70, 3, device=device), torch.arange(4, device=device)

    def run(network):
        scores = saliency.compute_radial_saliency(
            points, saliency.loss_gradient(network, points, labels)
        )
        rng = torch.Generator().manual_seed(0)
        mixed = PointCutMix("saliency", p=1)(points, labels, scores, rng=rng).points
        gradients = torch.autograd.grad(network(mixed).sin().sum(), list(network.parameters()))
        return mixed, gradients

    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(run(copy.deepcopy(network)), run(network), rtol=0, atol=0)
        retained = [saliency.drop_salient_points(network, points, labels, 6) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert retained[0].shape == (4, 64, 3)
    assert torch.equal(*retained)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_under_autocast(device, name):
    network, points = build_network(name, 7).to(device), torch.rand(4, 80, 3, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        network(points).float().square().sum().backward()
        actual = network.eval()(points)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert_near(actual, network(points).double(), 0.1)


@pytest.mark.parametrize("name", [*CLASSIFIERS, "PointAugmentGenerator", "EdgeConvGenerator"])
def test_networks_compile_whole_and_once(device, name):
    torch.compiler.reset()
    graphs, network = [], randomize_weights(build_network(name)).to(device)
    compiled = torch.compile(network, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for _ in range(3):
        points = torch.rand(4, 80, 3, device=device)
        actual = models.predict(compiled, points)
    assert len(graphs) == 1
    assert (actual.features is not None) == (name in CLASSIFIERS)


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_features_can_be_mixed_between_stages(name, depth):
    network, points = randomize_weights(build_network(name, 5)).eval(), torch.rand(4, 40, 3)
    levels = network.encode(points, depth)
    assert len(levels) == depth + 1
    assert torch.equal(network.finish(levels).logits, network(points))
    # With a mixing weight of 1, the mix is the partner.
    plan = PointMixup(tolerance=1).draw(levels[-1].xyz, weight=1.0)
    swapped = [models.Level(x.xyz[plan.partner], x.features[plan.partner]) for x in levels]
    mixed = models.Level(plan.carry(levels[-1].xyz), plan.carry(levels[-1].features))
    if name != "DGCNN":  # whose pooling joins the levels point by point
        swapped[-1] = mixed
    expected = network(points)[plan.partner]
    samples_again = depth < 2 or name in ("PointNeXt", "DeLA")
    assert_near(network.finish(swapped).logits, expected.double(), 0.2 if samples_again else 1e-4)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_serve_as_encoders(name):
    network, points = build_network(name, 5).eval(), torch.rand(2, 40, 3)
    expected = network.predict(points).features
    network.head = None
    features = network.extract_features(points)
    assert features.shape == (2, network.feature_width)
    assert torch.equal(features, expected)


def test_wrong_channels_are_an_error():
    with pytest.raises(ValueError, match="in_channels=3"):
        models.PointNet()(torch.zeros(2, 10, 6))
    with pytest.raises(ValueError, match="transpose"):
        models.DGCNN()(torch.zeros(2, 3, 100))


@pytest.mark.parametrize("generator_class", GENERATORS)
@pytest.mark.parametrize("size", [1, 7, 200])
def test_generators_start_as_the_identity(generator_class, size):
    points = torch.randn(3, size, 5)
    torch.testing.assert_close(generator_class(drop=0)(points), points)


@pytest.mark.parametrize("generator_class", GENERATORS)
def test_generators_stay_in_bounds_and_augment_in_evaluation(generator_class):
    generator, points = generator_class(keep_radius=False).eval(), torch.rand(2, 30, 3)
    for parameter in generator.parameters():
        nn.init.normal_(parameter)
    assert 0.03 < (generator(points, parts=(False, True)) - points).abs().max() < 0.0601
    matrix = torch.linalg.lstsq(points, generator(points, parts=(True, False))).solution
    assert 0.1 < (matrix - torch.eye(3)).abs().max() < 0.2501
    generator.keep_radius = True
    radii = [x.norm(dim=2).amax(1) for x in (generator(points, parts=(True, True)), points)]
    torch.testing.assert_close(*radii)


def test_normals_follow_the_matrix_only_when_it_is_used():
    generator = randomize_weights(models.PointAugmentGenerator(matrix_bound=None, normals=True))
    flat = torch.randn(4, 30, 3) * torch.tensor([1.0, 1, 0])
    points = torch.cat([flat, torch.tensor([0.0, 0, 1]).expand_as(flat)], 2)
    xyz, normals = generator(points, parts=(True, False)).chunk(2, 2)
    assert (xyz * normals).sum(2).abs().max() < 1e-5 < (normals - points[..., 3:]).abs().max()
    assert torch.equal(generator(points, parts=(False, True))[..., 3:], points[..., 3:])


def test_matrix_and_displacement_are_dropped_independently():
    generator, rng = models.EdgeConvGenerator(), torch.Generator().manual_seed(0)
    draws = [generator.draw_parts(torch.zeros(1), rng) for _ in range(800)]
    assert all(160 < draws.count((m, d)) < 240 for m in (False, True) for d in (False, True))


def test_ten_points_of_twelve_declared_channels_are_accepted():
    assert models.DGCNN(5, in_channels=12)(torch.rand(4, 10, 12)).shape == (4, 5)
