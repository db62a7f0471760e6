import copy

import pytest
import torch

import lightning_pcaug as pcaug
from tests.models.test_networks import randomize_weights
from tests.modules.helpers import RegularisedNet
from tests.parts import TinyNet, build_loader, build_trainer


def build_dgcnn():
    return randomize_weights(
        pcaug.DGCNN(4, dropout=0, k=4, widths=[8, 8, 8], embedding=16, head_widths=[8])
    )


@pytest.mark.parametrize(
    "build", [build_dgcnn, lambda: pcaug.PointNet2(4, dropout=0, centres=(12, 6))]
)
@pytest.mark.parametrize("depth", [1, 2])
def test_the_step_equals_mixing_the_levels_directly(build, depth, monkeypatch):
    module = pcaug.CutMixModule(build(), pcaug.PointMixup(), mix_depth=2).double()
    reference = copy.deepcopy(module)
    points = torch.rand(4, 24, 3).double()
    labels = torch.arange(4)
    torch.manual_seed(1)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "randint", lambda *_: torch.tensor(depth))
        actual = module.training_step((points, labels), 0)

    levels = reference.classifier.encode(points, depth)
    torch.manual_seed(1)
    plan = reference.mixer.draw(levels[-1].xyz)
    weight = plan.weight.double()

    def blend(x):
        matches = torch.stack(
            [x[b][index] for b, index in zip(plan.partner, plan.index, strict=True)]
        )
        return (1 - weight[:, None, None]) * x + weight[:, None, None] * matches

    for index in range(depth + 1) if build is build_dgcnn else [depth]:
        levels[index] = pcaug.Level(blend(levels[index].xyz), blend(levels[index].features))
    logs = reference.classifier.finish(levels).logits.log_softmax(1)
    expected = -((1 - weight) * logs[labels, labels] + weight * logs[labels, plan.partner]).mean()
    assert (weight > 0).all()
    torch.testing.assert_close(actual.double(), expected, atol=1e-6, rtol=1e-5)
    gradients = (
        torch.autograd.grad(loss, list(owner.parameters()))
        for loss, owner in ((actual, module), (expected, reference))
    )
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_batch_is_mixed_once_at_any_depth_and_evaluation_never(compiled):
    targets, depths = [], []

    class RecordingMixer(pcaug.PointMixup):
        is_inside_network = False

        def draw(self, points, *arguments, **options):
            depths.append(2 if points.shape[1] == 12 else int(self.is_inside_network))
            return super().draw(points, *arguments, **options)

    class Recording(pcaug.CutMixModule):
        def prediction(self, points, labels):
            self.mixer.is_inside_network = True
            return super().prediction(points, labels)

        def loss(self, logits, target):
            targets.append((self.training, target))
            self.mixer.is_inside_network = False
            return super().loss(logits, target)

    torch.compiler.reset()

    class TwoStages(RegularisedNet):
        def stages(self):
            return [self.apply_local, self.subsample]

        def subsample(self, level):
            return pcaug.Level(level.xyz[:, :12], level.features[:, :12])

    network = TwoStages()
    network = torch.compile(network, backend="eager") if compiled else network
    module = Recording(network, RecordingMixer(), mix_depth=2)
    build_trainer().fit(module, build_loader(12, 4), build_loader(2, 4))
    assert (len(depths), set(depths)) == (12, {0, 1, 2})
    for training, target in targets:
        assert ((target > 0).sum(1) == 2).all() if training else target.ndim == 1
    assert all("mix" in module.preview(*batch) for batch in build_loader())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pcaug.CutMixModule(TinyNet(4), mix_depth=1), "TinyNet is not one"),
        (
            lambda: pcaug.CutMixModule(pcaug.PointNetSegmenter(), mix_depth=1),
            "Segmenter is not one",
        ),
        (lambda: pcaug.CutMixModule(build_dgcnn(), mix_depth=4), "has 3 stages"),
        (
            lambda: pcaug.CutMixModule(build_dgcnn(), pcaug.SageMix(), mix_depth=1),
            "without saliency",
        ),
        (
            lambda: pcaug.AdversarialModule(build_dgcnn(), None, pcaug.RSMix(), mix_depth=1),
            "generator",
        ),
    ],
)
def test_an_unsuitable_network_or_mixer_is_an_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_an_own_training_step_that_would_skip_mixing_is_an_error():
    class OwnStep(pcaug.CutMixModule):
        def training_step(self, batch, batch_idx):
            points, labels = self.augment(*self.unpack_batch(batch))
            return self.loss(self(points), labels)

    module = OwnStep(build_dgcnn(), pcaug.PointMixup(), mix_depth=2)
    with pytest.raises(ValueError, match=r"mix_depth=2 .* super\(\).training_step"):
        build_trainer().fit(module, build_loader(1))
    assert module.global_step == 0


def test_an_own_training_step_that_calls_super_mixes_every_batch():
    class OwnStep(pcaug.CutMixModule):
        def training_step(self, batch, batch_idx):
            return 2 * super().training_step(batch, batch_idx)

        def loss(self, logits, target):
            is_mixed.append(target.is_floating_point())
            return super().loss(logits, target)

    is_mixed = []
    build_trainer().fit(OwnStep(build_dgcnn(), pcaug.PointMixup(), mix_depth=2), build_loader(8))
    assert is_mixed == [True] * 8
