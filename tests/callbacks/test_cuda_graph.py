"""A captured step trains what the eager one does. On the CPU, an emulated graph replays it."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import lightning_pcaug as pcaug
from lightning_pcaug.config.presets import METHOD_KINDS, PRESETS, get_preset_kind
from tests.callbacks.helpers import AtStep, assert_same_training, build_preset, build_small_net
from tests.modules.helpers import build_small_generator
from tests.parts import build_loader, build_shapes

CLASSIFIERS = [name for name in PRESETS if get_preset_kind(name) == "classifier"]
METHODS_WITH_FIXED_DEPTH = [
    name for name in PRESETS if get_preset_kind(name) in METHOD_KINDS and name != "manifold-mixup"
]
SAVING = {"max_epochs": 3, "enable_checkpointing": True}


@pytest.mark.parametrize("name", [*CLASSIFIERS, *METHODS_WITH_FIXED_DEPTH, "published-loss"])
def test_every_preset_is_one_graph_that_trains_as_the_eager_step(name, fit):
    module = build_preset(name, *["pointaugment"] * (name == "published-loss"))
    if name not in CLASSIFIERS:
        module.classifier = build_small_net()
    if name == "adaptpoint":
        module.generator = pcaug.AdaptPointGenerator(4, 4)
        module.discriminator = pcaug.Discriminator((8, 8), (8, 4))
    elif isinstance(generator := getattr(module, "generator", None), pcaug.Generator):
        small = {"widths": (8, 8, 16), "displacement_widths": (8, 8)}
        module.generator = type(generator)(**generator.get_init_args() | small)
    if hasattr(module, "replay_batches"):
        module.replay_batches = 3  # so that it fills, and wraps around, during replays
    batch_count = 3 if name in CLASSIFIERS else 8
    data, options = build_loader(batch_count, 4), {"max_epochs": 2, "deterministic": True}
    captured, capture = fit(module, data, None, **options)
    assert (capture.unsupported_reason, capture.recording_count) == (None, 1)
    assert captured.global_step == 2 * batch_count
    assert_same_training(captured, fit(module, data, False, **options)[0])


@pytest.mark.parametrize(
    "names",
    [
        ["pointnet", "cutmix-s"],
        ["pointnet2", "pointmixup"],
        ["dgcnn-small", "pointaugment"],
        ["pointnext", "sinpoint"],
        ["dela-small", "cutmix-k"],
        ["dgcnn-small", "adaptpoint"],
    ],
)
def test_segmentation_is_one_graph_too(names, fit):
    module = build_preset("segmentation", *names, flags=["--data.parts=true"])
    module.within_class = True
    if names[1] == "pointaugment":
        module.generator = build_small_generator()
    elif names[1] == "adaptpoint":
        module.generator = pcaug.AdaptPointGenerator(4, 4)
        module.discriminator = pcaug.Discriminator((8, 8), (8, 4))
    data = build_shapes(parts=True, batch_size=6)
    options = {"deterministic": True, "limit_val_batches": 0}
    captured, capture = fit(module, data, None, **options)
    assert (capture.unsupported_reason, capture.recording_count, captured.global_step) == (
        None,
        1,
        5,
    )
    assert_same_training(captured, fit(module, data, False, **options)[0])


def test_a_clean_finish_is_recorded_again(fit):
    module = pcaug.CutMixModule(build_small_net(), clean_finish=0.5, lr_warmup=0.2)
    captured, capture = fit(module, build_loader(12), None)
    assert capture.recording_count == 2
    assert_same_training(captured, fit(module, build_loader(12), False)[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.mixer, "p", 1.0),
        lambda m: setattr(m, "mixer", pcaug.RSMix()),
        lambda m: setattr(m, "label_smoothing", 0.3),
        lambda m: setattr(m, "transforms", [pcaug.RotateUp()]),
        lambda m: m.classifier.eval(),
        lambda m: m.classifier[0].requires_grad_(False),
        lambda m: m.trainer.optimizers[0].param_groups[0].update(weight_decay=0.5),
        lambda m: setattr(m.classifier[2].bias, "data", m.classifier[2].bias.data + 1),
    ],
)
def test_a_change_during_the_run_takes_effect(change, fit):
    module, callbacks = pcaug.CutMixModule(build_small_net()), [AtStep(6, change)]
    captured, capture = fit(module, build_loader(12), None, callbacks, deterministic=True)
    assert capture.recording_count == 2
    assert_same_training(
        captured, fit(module, build_loader(12), False, callbacks, deterministic=True)[0]
    )


def reload_optimizer(module):
    optimizer = module.trainer.optimizers[0]
    state = copy.deepcopy(optimizer.state_dict())
    for parameter_state in state["state"].values():
        parameter_state["exp_avg"].zero_()
    optimizer.load_state_dict(state)
    optimizer.param_groups[0]["lr"] = 2**-4


def reset_momentum(module):
    for parameter_state in module.trainer.optimizers[0].state.values():
        parameter_state["exp_avg"] = torch.zeros_like(parameter_state["exp_avg"])


@pytest.mark.parametrize("change", [reload_optimizer, reset_momentum])
def test_a_replaced_optimizer_state_is_used(change, fit):
    module = pcaug.CutMixModule(build_small_net(), scheduler=None)
    callbacks = [AtStep(6, change)]
    captured, capture = fit(module, build_loader(12), None, callbacks, deterministic=True)
    assert (capture.unsupported_reason, capture.recording_count) == (None, 2)
    assert_same_training(
        captured, fit(module, build_loader(12), False, callbacks, deterministic=True)[0]
    )


@pytest.mark.parametrize("adds_group", [False, True])
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, partial(torch.optim.SGD, momentum=0.9)])
def test_unfrozen_layers_are_trained_by_a_new_recording(optimizer, adds_group, fit):
    def unfreeze(module):
        layer = module.classifier[0].requires_grad_(True)
        if adds_group:
            module.trainer.optimizers[0].add_param_group({"params": list(layer.parameters())})

    def build_optimizer(parameters):
        return optimizer([p for p in parameters if p.requires_grad or not adds_group], lr=2**-6)

    module = pcaug.CutMixModule(build_small_net(), optimizer=build_optimizer, scheduler=None)
    # A bias before batch norm has only rounding errors as its gradient, which Adam amplifies.
    module.classifier[0] = pcaug.PooledPointwise(3, 16, bias=False).requires_grad_(False)
    options = {"callbacks": [AtStep(6, unfreeze)], "deterministic": True, "fuses_eagerly": False}
    captured, capture = fit(module, build_loader(12), None, **options)
    assert (capture.unsupported_reason, capture.recording_count) == (None, 2)
    assert not torch.equal(captured.classifier[0].linear.weight, module.classifier[0].linear.weight)
    assert_same_training(captured, fit(module, build_loader(12), False, **options)[0])


def test_batches_of_clouds_are_captured(fit):
    batches = [pcaug.Clouds(x, per_cloud={"label": y}) for x, y in build_loader(6)]
    data, module = DataLoader(batches, batch_size=None), pcaug.CutMixModule(build_small_net())
    captured, capture = fit(module, data, None, deterministic=True)
    assert (capture.unsupported_reason, capture.recording_count) == (None, 1)
    assert_same_training(captured, fit(module, data, False, deterministic=True)[0])


def test_a_short_last_batch_runs_eagerly_between_replays(fit):
    data = DataLoader(TensorDataset(torch.randn(33, 24, 3), torch.arange(33) % 4), 6)
    module = pcaug.AdversarialModule(
        build_small_net(), build_small_generator(), replay_batches=2, gradient_clip_val=0.1
    )
    options = {"max_epochs": 3, "deterministic": True}
    captured, capture = fit(module, data, None, **options)
    assert capture.recording_count == 1
    assert_same_training(captured, fit(module, data, False, **options)[0])


@pytest.mark.parametrize(
    "build",
    [pcaug.CutMixModule, partial(pcaug.AdversarialModule, generator=build_small_generator())],
)
def test_resuming_under_capture(build, fit, tmp_path):
    module, saver = build(build_small_net()), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    options = {"max_epochs": 3, "deterministic": True}
    uninterrupted, _ = fit(
        module, build_loader(8), None, [saver], enable_checkpointing=True, **options
    )
    resumed, capture = fit(
        module, build_loader(8), None, ckpt_path=tmp_path / "epoch=0.ckpt", **options
    )
    assert capture.recording_count == 1
    assert_same_training(resumed, uninterrupted)


def test_a_non_finite_loss_stops_a_captured_run_and_leaves_the_checkpoint(fit, tmp_path):
    inject_nan = AtStep(12, lambda module: module.classifier[2].bias.data.fill_(torch.nan))
    saver = ModelCheckpoint(tmp_path, "kept", every_n_train_steps=1, enable_version_counter=False)
    with pytest.raises(FloatingPointError, match="NaN or infinity, so it is not saved"):
        fit(
            pcaug.CutMixModule(build_small_net()),
            build_loader(8),
            None,
            [inject_nan, saver],
            **SAVING,
        )
    assert torch.load(tmp_path / "kept.ckpt")["global_step"] == 12
    with pytest.raises(FloatingPointError, match="loss is nan at epoch 1"):
        fit(
            pcaug.CutMixModule(build_small_net()), build_loader(8), None, [inject_nan], max_epochs=3
        )


def test_the_adversarial_emd_is_solved_only_when_it_is_logged(fit, monkeypatch):
    solved = []
    counted = lambda *pair: solved.append(1) or pcaug.emd(*pair)  # noqa: E731
    monkeypatch.setattr("lightning_pcaug.modules.adversarial.emd", counted)
    module = pcaug.AdversarialModule(build_small_net(), build_small_generator(drop=0))
    trained, _ = fit(module, build_loader(12), None, log_every_n_steps=5)
    assert len(solved) == 3  # steps 5 and 10, and the epoch's last
    expected = pcaug.emd(*(view.points for view in trained.views.values())).mean()
    assert trained.trainer.callback_metrics["train/emd"] == pytest.approx(expected.item(), rel=1e-4)
