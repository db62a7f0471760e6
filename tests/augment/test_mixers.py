import pytest
import torch
from torch.nn import functional as F

import lightning_pcaug as pcaug
from lightning_pcaug.augment import mixing, search
from lightning_pcaug.augment.draws import random_beta
from tests.augment.helpers import make_rng

MIXERS = {
    "R": lambda **k: pcaug.PointCutMix("random", **k),
    "K": lambda **k: pcaug.PointCutMix("knn", **k),
    "S": lambda **k: pcaug.PointCutMix("saliency", **k),
    "mixup": pcaug.PointMixup,
    "rsmix": pcaug.RSMix,
    "rsmix knn": lambda **k: pcaug.RSMix(knn=True, **k),
    "sagemix": pcaug.SageMix,
}
REPLACING_MIXERS = ["R", "K", "S", "rsmix", "rsmix knn"]


def make_batch(count=8, size=100, channels=3, device="cpu"):
    points = torch.rand(count, size, channels, device=device)
    return points, torch.arange(count, device=device) % 5, torch.rand(count, size, device=device)


@pytest.mark.parametrize("name", MIXERS)
def test_weights_labels_and_channels_agree(name, device):
    points, labels, saliency = make_batch(channels=5, device=device)
    before = points.clone()
    out = MIXERS[name](p=1)(points, labels, saliency, rng=make_rng())
    assert torch.equal(points, before)
    assert sorted(out.partner.tolist()) == list(range(8))
    assert (out.partner.cpu() != torch.arange(8)).all()
    torch.testing.assert_close(out.weight, out.source.mean(1))
    torch.testing.assert_close(out.carry(points[..., 3:]), out.points[..., 3:])
    each_point = F.one_hot(labels, 5).float()[:, None].expand(-1, 100, -1)
    torch.testing.assert_close(out.carry(each_point).mean(1), out.soft_labels(5))


@pytest.mark.parametrize("name", REPLACING_MIXERS)
def test_the_weight_is_the_fraction_replaced(name):
    points, labels, saliency = make_batch()
    out = MIXERS[name](p=1)(points, labels, saliency)
    owners = torch.arange(8)[:, None].expand(-1, 100)
    replaced = out.carry(owners) != owners
    assert torch.equal(out.points[~replaced], points[~replaced])
    assert torch.equal(replaced.float().mean(1), out.weight)
    assert len(out.weight.unique()) > 2
    assert (out.weight > 0).all()


@pytest.mark.parametrize("name", ["R", "K", "S"])
def test_cutmix_replaces_each_point_with_its_match(name):
    points, labels, saliency = make_batch()
    out = MIXERS[name](p=1)(points, labels, saliency)
    partners = points[out.partner]
    matches = pcaug.gather_points(partners, pcaug.match(points, partners, mixing.TOLERANCE).index)
    assert torch.equal(out.points, torch.where(out.source[..., None] == 1, matches, points))


@pytest.mark.parametrize("name", ["K", "S", "rsmix"])
def test_a_ball_is_replaced(name):
    points, labels, saliency = make_batch()
    out = MIXERS[name](p=1)(points, labels, saliency, weight=0.2)
    for cloud, inside, scores in zip(points, out.source == 1, saliency, strict=True):
        distances = torch.cdist(cloud, cloud)
        is_centre = distances[:, inside].amax(1) < distances[:, ~inside].amin(1)
        assert is_centre[scores.topk(10).indices if name == "S" else inside].any()


def test_random_mode_draws_other_points_for_each_cloud():
    out = pcaug.PointCutMix("random", p=1)(*make_batch()[:2], weight=0.5)
    assert len(out.source.unique(dim=0)) == 8


@pytest.mark.parametrize("name", [*REPLACING_MIXERS, "mixup"])
def test_a_fixed_weight(name):
    weight = torch.tensor([0, 0.01, 0.25, 0.29, 0.5, 0.77, 0.99, 1])
    torch.testing.assert_close(MIXERS[name](p=1)(*make_batch(), weight=weight).weight, weight)


@pytest.mark.parametrize("name", MIXERS)
def test_all_draws_come_from_the_rng(name, device):
    inputs, mixer = make_batch(device=device), MIXERS[name](p=0.8)
    state = torch.get_rng_state()
    first, again, other = (
        mixer(*inputs, rng=torch.Generator(device).manual_seed(s)) for s in (1, 1, 2)
    )
    assert torch.equal(first.points, again.points)
    assert not torch.equal(first.points, other.points)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("size", [1, 2, 33])
def test_batches_of_one_and_two(name, size):
    points, labels, saliency = make_batch(2, size)
    alone = MIXERS[name](p=1)(points[:1], labels[:1], saliency[:1])
    assert torch.equal(alone.points, points[:1])
    assert (alone.partner.tolist(), alone.weight.tolist()) == ([0], [0])
    assert MIXERS[name](p=1)(points, labels, saliency).partner.tolist() == [1, 0]


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_keep_their_type(name, dtype):
    points, labels, saliency = make_batch(size=301)
    out = MIXERS[name](p=1)(points.to(dtype), labels.int(), saliency)
    assert out.points.dtype == dtype
    torch.testing.assert_close(out.soft_labels(5).sum(1).float(), torch.ones(8))


def test_clouds_that_are_not_mixed_are_matched_with_themselves(monkeypatch):
    differing = []

    def count_pairs(a, b, *rest):
        differing.append((a != b).flatten(1).any(1).sum())
        return pcaug.match(a, b, *rest)

    monkeypatch.setattr(search, "match", count_pairs)
    points, labels, _ = make_batch(400, 10)
    out = pcaug.PointCutMix(p=0.25)(points, labels)
    assert differing == [(out.weight > 0).sum()]
    assert 70 < differing[0] < 130
    assert torch.equal(out.points[out.weight == 0], points[out.weight == 0])
    for off in pcaug.PointCutMix(p=0), pcaug.PointCutMix(beta=0):
        assert torch.equal(off(points, labels).points, points)
    assert len(differing) == 1


@pytest.mark.parametrize("beta", [0.05, 0.2, 1, 4, 50])
def test_the_beta_sampler_against_scipy(beta):
    from scipy import stats

    draws = random_beta(20_000, beta, make_rng(), torch.zeros(1))
    thresholds = torch.tensor([1e-4, 0.01, 0.2, 0.45, 0.5, 0.6, 0.9, 0.999])
    below = (draws[:, None] < thresholds).double().mean(0)
    assert below.tolist() == pytest.approx(stats.beta.cdf(thresholds, beta, beta), abs=0.012)


@pytest.mark.parametrize("name", MIXERS)
def test_one_plan_mixes_points_fields_and_features(name):
    points, labels, saliency = make_batch()
    mixer = MIXERS[name](p=0.7)
    plan = mixer.draw(points, saliency, rng=make_rng())
    assert torch.equal(plan.apply(points), mixer(points, labels, saliency, rng=make_rng()).points)
    owner = torch.arange(8.0)
    fields = {"owner": owner, "label": labels}, {"owner": owner[:, None].expand(8, 100)}
    out = plan.apply(pcaug.Clouds(points, None, *fields))
    expected = owner.lerp(owner[plan.partner], plan.weight)
    torch.testing.assert_close(out.per_cloud["owner"], expected)
    torch.testing.assert_close(out.per_point["owner"].mean(1), expected)
    assert torch.equal(out.per_cloud["label"].partner, labels[plan.partner])


@pytest.mark.parametrize("name", MIXERS)
def test_the_same_mix_at_any_scale_and_position(name):
    points, labels, saliency = make_batch()
    near, far = (
        MIXERS[name](p=1)(x, labels, saliency, rng=make_rng())
        for x in (points.double(), points.double() * 512 + 4096)
    )
    torch.testing.assert_close(far.weight, near.weight)
    torch.testing.assert_close((far.points - 4096) / 512, near.points)


def test_mixers_compile_to_one_graph():
    graphs, mixers = [], [make() for make in MIXERS.values()]

    def mix_with_each(*inputs):
        return [mixer(*inputs) for mixer in mixers]

    torch.compiler.reset()
    compiled = torch.compile(
        mix_with_each, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for seed in range(3):
        inputs, results = make_batch(size=20), []
        for call in mix_with_each, compiled:
            torch.manual_seed(seed)
            results.append([(out.points, out.soft_labels(5)) for out in call(*inputs)])
        torch.testing.assert_close(*results)
    assert len(graphs) == 1


def test_mixed_labels_are_a_target_for_torchs_cross_entropy():
    out, logits = pcaug.PointCutMix(p=1)(*make_batch()[:2]), torch.randn(8, 5)
    expected = F.cross_entropy(logits, out.soft_labels(5), label_smoothing=0.1)
    loss = torch.nn.CrossEntropyLoss(label_smoothing=0.1)(logits, out.labels)
    torch.testing.assert_close(loss, expected)
    with pytest.raises(TypeError, match=r"labels\.soft"):
        F.mse_loss(logits, out.labels)


def test_mixed_labels_are_a_target_for_nll_loss():
    out, logits = pcaug.PointCutMix(p=1)(*make_batch()[:2]), torch.randn(8, 5)
    expected = F.cross_entropy(logits, out.soft_labels(5))
    torch.testing.assert_close(F.nll_loss(logits.log_softmax(1), out.labels), expected)


def test_a_mixer_accepts_a_column_of_labels():
    points, labels, _ = make_batch()
    assert torch.equal(pcaug.PointCutMix()(points, labels[:, None]).labels.primary, labels)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_compose_mixes_an_array_and_warns_that_it_holds_no_labels(convert):
    points = convert(make_batch()[0])
    with pytest.warns(UserWarning, match=r"mixer\(points, labels\)"):
        result = pcaug.build_augmentation("cutmix-k")(points)
    assert (type(result), result.shape) == (type(points), points.shape)


def test_compose_asks_for_a_list_of_steps():
    with pytest.raises(TypeError, match="must be a list"):
        pcaug.Compose(pcaug.RotateUp(), pcaug.Jitter())


@pytest.mark.parametrize("channels", [3, 4, 5, 6, 7, 9, 12])
def test_swapped_axes_are_rejected(channels):
    swapped = torch.rand(2, channels, 100)
    for call in lambda: pcaug.emd(swapped, swapped), lambda: pcaug.RSMix()(swapped):
        with pytest.raises(ValueError, match="transpose"):
            call()


@pytest.mark.parametrize(("beta", "variance"), [(0.2, 1 / 5.6), (1, 1 / 12), (4, 1 / 36)])
def test_weights_follow_the_beta_distribution(beta, variance):
    weight = pcaug.PointCutMix(beta=beta, p=1)(*make_batch(1500, 50)[:2]).weight
    assert weight.mean() == pytest.approx(0.5, abs=0.04)
    assert weight.var() == pytest.approx(variance, rel=0.12)


def test_mixup_moves_every_point_by_the_same_fraction():
    points, labels, _ = make_batch()
    out = pcaug.PointMixup()(points, labels)
    matches = pcaug.gather_points(points[out.partner], out.index)
    torch.testing.assert_close(out.points, points.lerp(matches, out.weight[:, None, None]))
    assert (out.weight <= 0.5).all()


def test_blended_normals_keep_unit_length():
    points, labels, _ = make_batch(channels=6)
    points[..., 3:] = F.normalize(points[..., 3:], dim=2)
    normals, colours = (
        pcaug.PointMixup()(pcaug.Clouds(points, ["x", "y", "z", *names]), labels).points[..., 3:]
        for names in (["nx", "ny", "nz"], "rgb")
    )
    torch.testing.assert_close(normals.norm(dim=2), torch.ones(8, 100))
    assert colours.norm(dim=2).mean() < 0.99
    with pytest.raises(ValueError, match="Name the channels"):
        pcaug.PointMixup()(points, labels)


def test_rsmix_moves_a_rigid_patch_and_replaces_at_most_half():
    points, labels, _ = make_batch()
    out = pcaug.RSMix(p=1)(points, labels)
    offsets = out.points - pcaug.gather_points(points[out.partner], out.index)
    for offset, inside in zip(offsets, out.source == 1, strict=True):
        torch.testing.assert_close(offset[inside], offset[inside][:1].expand(int(inside.sum()), -1))
    assert out.weight.max() <= 0.5


def test_sagemix_follows_its_formula():
    points, labels, _ = make_batch(2)
    saliency = F.one_hot(torch.tensor([3, 8]), 100).float()
    out = pcaug.SageMix(sigma=0.5)(points, labels, saliency, weight=0.3)
    a, b = points[0], points[1, out.index[0]]
    radii = (points - points.mean(1, keepdim=True)).norm(dim=2).amax(1)
    own = 0.7 * (-((a - points[0, 3]) / radii[0]).square().sum(1) / 0.5).exp()
    other = 0.3 * (-((b - points[1, 8]) / radii[1]).square().sum(1) / 0.5).exp()
    torch.testing.assert_close(out.source[0], other / (own + other))
    assert pcaug.SageMix()(points * 100, labels, saliency * 0).points.isfinite().all()


def test_a_new_mixer_is_one_method():
    class TopHalf(pcaug.Mixer):
        def mix(self, pairs):
            return pairs.a[..., 1] > 0.5

    points, labels, _ = make_batch()
    out = TopHalf(p=1)(points, labels)
    assert torch.equal(out.weight, (points[..., 1] > 0.5).float().mean(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: pcaug.PointCutMix("k"), "mode must be one of"),
        (lambda x, y: pcaug.PointCutMix(p=1.5), "p must be between 0 and 1"),
        (lambda x, y: pcaug.PointCutMix(beta=-1), "beta must be at least 0"),
        (lambda x, y: pcaug.PointCutMix()(x.mT, y), "transpose"),
        (lambda x, y: pcaug.PointCutMix()(x, y[:3]), r"labels must be \[8\]"),
        (lambda x, y: pcaug.PointCutMix()(x, y, weight=2), "weight must be"),
        (lambda x, y: pcaug.PointCutMix("saliency")(x, y), "needs saliency"),
        (lambda x, y: pcaug.SageMix()(x, y, x), "saliency must be"),
        (lambda x, y: pcaug.PointCutMix()(x, y).carry(y), "values or rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(*make_batch()[:2])


def test_a_mix_is_plotted_without_a_display(tmp_path):
    from matplotlib.image import imread

    points, labels, _ = make_batch()
    views = pcaug.PointCutMix(p=1)(points, labels).views(points)
    path = pcaug.plot_clouds(views, tmp_path / "new" / "mix.png", [0, 1], [r"$\bad", "b"])
    red, _, blue = torch.from_numpy(imread(path))[..., :3].unbind(2)
    for third, colours in zip((red - blue).chunk(3), [(1, 0), (0, 1), (1, 1)], strict=True):
        assert ((third < -0.3).any(), (third > 0.3).any()) == colours
