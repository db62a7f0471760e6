"""An optimizer class that replaces another takes its own defaults."""

from pathlib import Path

import pytest
import torch
import yaml

from lightning_pcaug import ClassificationModule
from tests.cli.conftest import TINY_NET, run_fit, run_pcaug

ADAMW_FLAG = "--model.optimizer=torch.optim.AdamW"


@pytest.mark.parametrize(
    ("arguments", "learning_rate", "weight_decay"),
    [
        (["--config=dgcnn", ADAMW_FLAG], 0.001, 0.01),
        (["--config=adamw.yaml"], 0.001, 0.01),
        (["--config=dgcnn", "--config=adamw.yaml"], 0.001, 0.01),
        (["--config=sgd.yaml", ADAMW_FLAG], 0.001, 0.01),
        (["--config=dgcnn", ADAMW_FLAG, "--model.optimizer.lr=0.02"], 0.02, 0.01),
        (["--config=dgcnn", "--model.optimizer.lr=0.02", ADAMW_FLAG], 0.02, 0.01),
        (["--config=dgcnn", "--model.optimizer=SGD"], 0.1, 0.0001),
    ],
)
def test_arguments_of_another_class_are_reset(arguments, learning_rate, weight_decay, capsys):
    for name, optimizer in {
        "adamw": {"class_path": "torch.optim.AdamW"},
        "sgd": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5, "weight_decay": 0.3}},
    }.items():
        config = {"model": {"init_args": {"optimizer": optimizer}}}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(SystemExit, match="0"):
        run_pcaug("fit", *arguments, "--print_config")
    optimizer = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["optimizer"]
    actual = optimizer["init_args"]
    assert (actual["lr"], actual["weight_decay"]) == (learning_rate, weight_decay)


def test_both_optimizers_train_with_their_own_defaults():
    flags = [TINY_NET, ADAMW_FLAG, "--model.generator=tests.parts.TinyGenerator"]
    run = run_fit("dgcnn", "pointaugment", flags=[*flags, "--model.generator_optimizer=RMSprop"])
    path = run / "checkpoints/last.ckpt"
    groups = [state["param_groups"][0] for state in torch.load(path)["optimizer_states"]]
    actual = {(g.get("initial_lr", g["lr"]), g["weight_decay"]) for g in groups}
    assert actual == {(0.001, 0.01), (0.01, 0)}
    optimizer = ClassificationModule.load_from_checkpoint(path).optimizer([torch.zeros(1)])
    assert (type(optimizer), optimizer.defaults["weight_decay"]) == (torch.optim.AdamW, 0.01)
