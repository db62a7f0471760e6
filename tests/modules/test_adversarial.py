import copy
import itertools
import math
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import lightning_pcaug as pcaug
from lightning_pcaug.modules import losses
from lightning_pcaug.modules.replay import Replay
from tests.modules.helpers import (
    FirstPoint,
    LearningRateRecorder,
    RegularisedNet,
    build_small_generator,
    flatten_weights,
)
from tests.parts import TinyGenerator, TinyNet, build_loader, build_trainer

USED_HEADS = list(itertools.product([True, False], repeat=2))
SGD = partial(torch.optim.SGD, lr=1.0)


def test_the_losses_equal_hand_computed_values():
    # Two classes: the true one has probability 3/4 for P and 1/2 for P'.
    clean = pcaug.Prediction(torch.tensor([[math.log(3), 0]]), torch.tensor([[1.0, 2]]), 0.01)
    augmented = pcaug.Prediction(torch.zeros(1, 2), torch.tensor([[1.0, 4]]), 0.02)
    before = 0.8 * math.log(4 / 3) + 0.2 * math.log(4)
    after = math.log(2)
    rho = 1.2 * math.exp(0.75)
    module = pcaug.AdversarialModule(FirstPoint(), TinyGenerator())
    for target in torch.tensor([0]), torch.tensor([[1.0, 0]]):
        expected = after + 15 * abs(1 - math.exp(after - rho * before)) + 0.02
        assert module.generator_loss(clean, augmented, target) == pytest.approx(expected)
        assert module.classifier_loss(clean, augmented, target) == pytest.approx(
            before + after + 0.03 + 10 * 2
        )


@pytest.mark.parametrize(("weight", "rewards_higher_loss"), [(1, False), (10, True)])
def test_only_a_large_weight_is_adversarial(weight, rewards_higher_loss):
    before, after = (torch.tensor([1.233], requires_grad=True) for _ in range(2))
    losses.compute_hardness_loss(before, after, torch.tensor([2.67]), weight).backward()
    assert (after.grad < 0) == rewards_higher_loss
    assert before.grad is None
    assert losses.compute_hardness_loss(before, after + 1000, torch.ones(1), weight).isfinite()


def test_each_phase_changes_only_its_own_network():
    class StateRecorder(Callback):
        def __init__(self):
            self.states = []

        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.on_train_batch_end(trainer, module)

        def on_train_batch_end(self, trainer, module, *_):
            batch_count = int(module.classifier.features[1].num_batches_tracked)
            with_gradient = any(p.grad is not None for p in module.classifier.parameters())
            self.states.append(
                (
                    flatten_weights(module.generator),
                    flatten_weights(module.classifier),
                    batch_count,
                    with_gradient,
                )
            )

    recorder = StateRecorder()
    fit_trainer = build_trainer(callbacks=[recorder], detect_anomaly=True)
    fit_trainer.fit(
        pcaug.AdversarialModule(TinyNet(4), build_small_generator(drop=0)), build_loader(1)
    )
    start, between, end = recorder.states
    assert [torch.equal(start[k], between[k]) for k in (0, 1)] == [False, True]
    assert [torch.equal(between[k], end[k]) for k in (0, 1)] == [True, False]
    # P counts before the generator's update, P' only in the classifier's phase.
    assert [state[2:] for state in recorder.states] == [(1, False), (2, True), (2, False)]


@pytest.mark.parametrize("drop", [0, 0.5, 1])
def test_one_global_step_a_batch_and_everything_logged(drop):
    fit_trainer = build_trainer(max_steps=7, max_epochs=-1)
    module = pcaug.AdversarialModule(
        TinyNet(4), build_small_generator(drop=drop), pcaug.PointCutMix(), replay_batches=2
    )
    fit_trainer.fit(module, build_loader(4))
    assert (fit_trainer.global_step, fit_trainer.fit_loop.epoch_loop.total_batch_idx) == (7, 6)
    names = {"loss", "rho", "hardness", "emd", *["generator_loss"] * (drop < 1)}
    assert {f"train/{name}" for name in names} <= fit_trainer.callback_metrics.keys()
    assert (fit_trainer.callback_metrics["train_epoch/emd"] > 0) == (drop < 1)


class AxisScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor([1.1, 0.9, 1.2]))

    def forward(self, points):
        return points * self.factor


def compute_weight_changes(data, fit_trainer=None, **options):
    module = pcaug.AdversarialModule(
        FirstPoint(), AxisScale(), optimizer=SGD, generator_optimizer=SGD, scheduler=None, **options
    )
    before = copy.deepcopy(module)
    (fit_trainer or build_trainer()).fit(module, data)
    return [
        flatten_weights(getattr(module, n)) - flatten_weights(getattr(before, n))
        for n in ("generator", "classifier")
    ]


def test_clipping_bounds_each_networks_update():
    changes = compute_weight_changes(build_loader(1, classes=3), gradient_clip_val=0.01)
    assert [change.norm().item() for change in changes] == pytest.approx([0.01, 0.01], rel=1e-3)


def test_loss_scaling_is_undone_for_both_networks():
    scaled = build_trainer(
        plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))
    )
    data = build_loader(1, classes=3)
    torch.testing.assert_close(compute_weight_changes(data, scaled), compute_weight_changes(data))


@pytest.mark.parametrize("growth_interval", [1, 1000])
def test_a_changing_loss_scale_preserves_accumulated_gradients(growth_interval):
    scaler = torch.amp.GradScaler("cpu", 256, growth_interval=growth_interval)
    scaled, data = (
        build_trainer(plugins=MixedPrecision("16-mixed", "cpu", scaler)),
        build_loader(2, classes=3),
    )
    changes = (
        compute_weight_changes(data, fit_trainer, accumulate_grad_batches=2)
        for fit_trainer in (scaled, None)
    )
    torch.testing.assert_close(*changes)


def test_a_skipped_head_trains_as_one_multiplied_by_zero():
    def fit_weights():
        torch.manual_seed(0)
        generator = build_small_generator(noise=0)
        drops = itertools.cycle([heads for heads in USED_HEADS for _phase in range(2)])
        generator.draw_parts = lambda *_: tuple(map(as_flag, next(drops)))
        sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1)
        module = pcaug.AdversarialModule(
            FirstPoint(), generator, generator_optimizer=sgd, optimizer=sgd, replay_batches=0
        )
        build_trainer(precision="64").fit(module, build_loader(8, classes=3))
        return flatten_weights(module)

    as_flag = bool
    skipped = fit_weights()
    as_flag = torch.tensor
    torch.testing.assert_close(fit_weights(), skipped)


def test_accumulation_equals_the_larger_batch():
    fit_trainer = build_trainer()
    accumulated = compute_weight_changes(
        build_loader(2, 6, 3), fit_trainer, accumulate_grad_batches=2
    )
    torch.testing.assert_close(accumulated[0], compute_weight_changes(build_loader(1, 12, 3))[0])
    assert fit_trainer.global_step == 1


def test_the_emd_penalty_moves_the_generator_towards_the_identity():
    data = build_loader(1, classes=3)
    pull = compute_weight_changes(data, emd_weight=1.0)[0] - compute_weight_changes(data)[0]
    assert pull.sign().tolist() == [-1, 1, -1]


def test_the_generators_scheduler_is_stepped():
    rates = LearningRateRecorder()
    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    module = pcaug.AdversarialModule(
        TinyNet(4), TinyGenerator(), scheduler=None, generator_scheduler=halving
    )
    build_trainer(callbacks=[rates], max_epochs=3).fit(module, build_loader(1))
    assert rates.history == [[1e-3, 1e-3], [1e-3, 5e-4], [1e-3, 2.5e-4]]


@pytest.mark.parametrize(
    "build", [pcaug.CutMixModule, partial(pcaug.AdversarialModule, generator=TinyGenerator())]
)
def test_a_non_finite_loss_stops_the_run_and_leaves_the_checkpoint(build, tmp_path):
    class InjectNaN(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.classifier.head[1].bias.data[0] = torch.nan

    fit_trainer = build_trainer(
        max_epochs=3,
        enable_checkpointing=True,
        callbacks=[InjectNaN(), ModelCheckpoint(tmp_path, "kept", "val/loss")],
    )
    with pytest.raises(FloatingPointError, match="loss is nan at epoch 1"):
        fit_trainer.fit(build(TinyNet(4)), build_loader(), build_loader(1))
    state = torch.load(tmp_path / "kept.ckpt")["state_dict"]
    assert all(value.isfinite().all() for value in state.values())


def test_replay_fills_half_a_batch_once_full_and_keeps_labels_with_their_clouds():
    def build_batch(first):
        labels = torch.arange(first, first + 4)
        return labels.float().view(4, 1, 1).expand(4, 5, 3), pcaug.MixedLabels(
            labels, -labels, labels / 99
        )

    replay = Replay()
    for first in 0, 10:
        assert replay.mix_in(*build_batch(50), 2, 0.5)[1].own.tolist() == [50, 51, 52, 53]
        replay.add(*build_batch(first))
    replay.add(*build_batch(20))
    points, labels = replay.mix_in(*build_batch(50), 2, 0.5)
    assert labels.own[:2].tolist() == [50, 51]
    assert all(10 <= label < 24 for label in labels.own[2:])
    assert points[:, 0, 0].tolist() == labels.own.tolist() == (-labels.partner).tolist()


def test_missing_features_are_reported_once_with_the_remedy():
    module = pcaug.AdversarialModule(TinyNet(4), pcaug.RandomDeformation())
    with pytest.warns(UserWarning, match=r"TinyNet gives no features.*Prediction\(") as caught:
        build_trainer(max_epochs=2).fit(module, build_loader(2))
    assert sum("no features" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("error:.*gives no features")
@pytest.mark.parametrize(("network", "weight"), [(RegularisedNet(), 10), (TinyNet(4), 0)])
def test_features_are_not_reported_if_given_or_unused(network, weight):
    module = pcaug.AdversarialModule(network, TinyGenerator(), feature_weight=weight)
    build_trainer().fit(module, build_loader(1))


class LearnedMixer(pcaug.Mixer):
    def __init__(self):
        super().__init__(p=1)
        self.score = nn.Linear(3, 1)

    def mix(self, pairs):
        return self.score(pairs.a)[..., 0].sigmoid()


@pytest.mark.parametrize("argument", ["mixer", "transforms"])
def test_a_mixer_with_weights_is_trained_with_the_classifier(argument):
    mixer, options = LearnedMixer(), {"replay_batches": 1, "emd_weight": 1.0}
    module = pcaug.AdversarialModule(
        RegularisedNet(), TinyGenerator(), **{argument: mixer}, **options
    )
    before = copy.deepcopy(module)
    build_trainer().fit(module, build_loader(3))
    for name in argument, "generator", "classifier":
        assert not torch.equal(*(flatten_weights(getattr(m, name)) for m in (module, before)))


class Detached(TinyGenerator):
    def forward(self, points):
        return super().forward(points).detach()


class DetachedIdentity(TinyGenerator):
    def forward(self, points):
        return points + 0 * self.move(points).detach()


class ReturnsLoss(TinyGenerator):
    def forward(self, points):
        return super().forward(points), self.move.weight.sum()


@pytest.mark.parametrize(
    ("generator", "message"),
    [
        (Detached(), "Detached has no gradient path"),
        (ReturnsLoss(), "ReturnsLoss must return one .* tensor of points, got tuple"),
        (pcaug.PointMixup(), "generator PointMixup changes them"),
    ],
)
def test_an_invalid_generator_is_an_error(generator, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_trainer().fit(pcaug.AdversarialModule(RegularisedNet(), generator), build_loader(1))


def test_a_generator_that_stays_the_identity_without_a_gradient_is_reported():
    module = pcaug.AdversarialModule(RegularisedNet(), DetachedIdentity())
    with pytest.warns(UserWarning, match="DetachedIdentity has no gradient path"):
        build_trainer().fit(module, build_loader(50, 2))


def test_a_frozen_generator_is_accepted():
    module = pcaug.AdversarialModule(RegularisedNet(), TinyGenerator().requires_grad_(False))
    build_trainer().fit(module, build_loader(1))
    assert module.trainer.callback_metrics["train/emd"] > 0


class ClassShift(nn.Module):
    def __init__(self):
        super().__init__()
        self.shifts = nn.Parameter(torch.rand(4, 3))

    @pcaug.accepts_clouds
    def forward(self, clouds, rng=None):
        return clouds.with_points(clouds.points + self.shifts[clouds.per_cloud["label"], None])


def test_a_class_conditional_generator_receives_the_labels():
    module = pcaug.AdversarialModule(RegularisedNet(), ClassShift(), replay_batches=0)
    before, data = module.generator.shifts.clone(), build_loader(1, classes=3)
    build_trainer().fit(module, data)
    shifts = module.generator.shifts
    assert (shifts != before).any(1).tolist() == [True, True, True, False]
    points, labels = next(iter(data))
    for views in module.views, module.preview(points, labels):
        torch.testing.assert_close(views["generated"].points, points + shifts[labels, None])


def test_an_override_of_generate_may_split_the_batch():
    class Halves(pcaug.AdversarialModule):
        def generate(self, points):
            return torch.cat(list(map(super().generate, points.chunk(2))))

    module = Halves(RegularisedNet(), build_small_generator(drop=0))
    build_trainer().fit(module, build_loader(1))
    assert module.views["generated"].points.shape == (6, 24, 3)
