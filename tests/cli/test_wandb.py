"""Reads real offline W&B runs back."""

import json
import socket
import struct
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import torch
import wandb
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from lightning_pcaug.experiments.tracking import is_logged_in
from lightning_pcaug.pictures import OWN_COLOUR, PARTNER_COLOUR, get_part_colours
from tests.cli.conftest import TINY, TINY_NET, read_json, run_fit, run_pcaug

BLOCK, HEADER = 32768, 7


def read_records(run):
    wandb.teardown()  # older versions flush the file only then
    (file,) = run.glob("wandb/offline-run-*/run-*.wandb")
    data, offset, pending = file.read_bytes(), HEADER, b""
    while offset + HEADER <= len(data):
        if -offset % BLOCK < HEADER:
            offset += -offset % BLOCK
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        offset += HEADER + length
        pending += data[offset - length : offset]
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(pending)
            pending = b""


def parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_history(run):
    return [
        parse_items(record.history.item)
        for record in read_records(run)
        if record.HasField("history")
    ]


def read_logged_config(run):
    # The first record holds the config of `wandb.init`, and later ones what was added to it.
    updates = [(record.run.config.update, record.config.update) for record in read_records(run)]
    return parse_items(item for pair in updates for update in pair for item in update)


def get_run_id(run):
    return next(record.run.run_id for record in read_records(run) if record.HasField("run"))


def read_summary_updates(run):
    updates = (record.summary.update for record in read_records(run) if record.HasField("summary"))
    return parse_items(item for update in updates for item in update)


def read_first_cloud(run, view):
    row = next(row for row in read_history(run) if f"clouds/{view}.objects" in row)
    (file,) = run.glob(f"wandb/offline-run-*/files/{row[f'clouds/{view}.objects'][0]['path']}")
    return np.array(read_json(file))


@pytest.fixture
def _remove_key(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "absent"))
    with socket.create_server(("127.0.0.1", 0)) as server:  # in case it did go online
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        wandb.teardown()
        yield
        wandb.teardown()


@pytest.mark.usefixtures("_remove_key")
def test_with_no_key_it_logs_config_metrics_and_clouds_offline(capsys):
    run = run_fit("wandb", "cutmix-k")
    assert "wandb sync" in capsys.readouterr().out
    assert read_logged_config(run)["model"]["init_args"]["mixer"]["init_args"]["mode"] == "knn"
    logged = {k: v for row in read_history(run) for k, v in row.items()}
    summary = read_json(run / "summary.json")
    for key in "train/loss", "val/loss", "val/accuracy", "val/mean_class_accuracy":
        assert logged[key] == pytest.approx(summary[key])

    original, partner, mix = (
        read_first_cloud(run, view) for view in ("original", "partner", "mix")
    )
    taken = (mix[:, 3:] == PARTNER_COLOUR).all(1)
    assert taken.any()
    assert (original[:, 3:] == OWN_COLOUR).all()
    assert np.array_equal(mix[~taken], original[~taken])
    assert set(map(tuple, mix[taken])) <= set(map(tuple, partner))

    without_wandb = run_fit("cutmix-k")
    assert not list(without_wandb.glob("wandb"))
    weights = [torch.load(r / "checkpoints/last.ckpt")["state_dict"] for r in (run, without_wandb)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_generator_is_shown_beside_its_input_and_robustness_makes_a_table():
    run = run_fit(
        "wandb", "pointaugment", flags=[TINY_NET, "--model.generator=tests.parts.TinyGenerator"]
    )
    assert (
        0
        < np.abs(read_first_cloud(run, "original") - read_first_cloud(run, "generated"))[
            :, :3
        ].max()
        <= 0.1
    )
    assert {"train/generator_loss", "train/rho", "train/hardness", "train/emd"} <= {
        k for row in read_history(run) for k in row
    }
    scored = run_pcaug(
        "robustness", "--config=wandb", "--ckpt_path", run / "checkpoints/last.ckpt", "--drop=[]"
    )
    (table,) = scored.glob("wandb/offline-run-*/files/media/table/robustness*")
    expected = read_json(scored / "robustness.json")["corruptions"]
    assert {row[0]: row[1:6] for row in read_json(table)["data"]} == expected


def test_resuming_and_testing_continue_the_training_run():
    first = run_fit("wandb")
    resume = ["--ckpt_path", first / "checkpoints/last.ckpt", "--trainer.max_epochs=2"]
    resumed = run_pcaug("fit", "--config=wandb", *resume)
    test = ["test", "--config=wandb", "--ckpt_path", resumed / "checkpoints/best.ckpt"]
    tested, voted = run_pcaug(*test), run_pcaug(*test, "--model.votes=2")
    assert get_run_id(first) == get_run_id(resumed) == get_run_id(tested) != get_run_id(voted)
    assert read_logged_config(tested)["trainer"]["max_epochs"] == 2
    assert read_summary_updates(tested)["test/loss"] == read_json(tested / "test.json")["test/loss"]


def test_a_study_logs_one_run_for_each_training_with_its_scores():
    flags = ["--config=wandb", "--robustness=true", "--jobs=1", "--seeds", "0", "1"]
    run_pcaug("study", *TINY, TINY_NET, *flags)
    runs = [path.parent for path in Path().rglob("summary.json")]
    assert len(set(map(get_run_id, runs))) == len(list(Path().rglob("offline-run-*"))) == 2
    for run in runs:
        (tested,), (corrupted,) = run.glob("*/test.json"), run.glob("*/robustness.json")
        logged = read_summary_updates(run)
        assert logged["best val/loss"] == read_json(run / "summary.json")["best"]["val/loss"]
        assert logged["test/loss"] == read_json(tested)["test/loss"]
        assert logged["corrupted"] == read_json(corrupted)["corrupted"]
        assert any("train/loss" in row for row in read_history(run))


class UnauthorizedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_error(401)


@pytest.mark.parametrize(("port", "expected"), [("its own", True), ("another", False)])
def test_a_login_to_a_self_hosted_server_is_found(port, expected, monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        machine = host if port == "its own" else "127.0.0.1:1"
        Path("netrc").write_text(f"machine {machine} login user password {'0' * 40}")
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{host}")
        wandb.teardown()
        try:
            assert is_logged_in() == expected
        finally:
            wandb.teardown()
            server.shutdown()


def test_a_point_of_the_sweep_runs():
    sweep = yaml.safe_load((Path(__file__).parents[2] / "sweeps/cutmix.yaml").read_text())
    point = [f"--{name}={choices['values'][-1]}" for name, choices in sweep["parameters"].items()]
    macros = {"${args}": point, "${program}": [sweep["program"]]}
    program, *arguments = (word for part in sweep["command"] for word in macros.get(part, [part]))
    run = run_pcaug(*arguments, *TINY)
    mixer = read_logged_config(run)["model"]["init_args"]["mixer"]["init_args"]
    assert (program, mixer["p"], mixer["beta"]) == ("pcaug", 1, 4)
    assert any(sweep["metric"]["name"] in row for row in read_history(run))


def test_parts_are_coloured_and_the_truth_stands_beside_the_prediction():
    run = run_fit("wandb", "segmentation", "dgcnn-small", "cutmix-k", flags=["--data.parts=true"])
    truth, prediction, mix = (
        read_first_cloud(run, view) for view in ("truth", "prediction", "mix")
    )
    np.testing.assert_array_equal(truth[:, :3], prediction[:, :3])
    palette = set(map(tuple, get_part_colours(np.arange(17))))
    assert all(set(map(tuple, cloud[:, 3:])) <= palette for cloud in (truth, prediction, mix))
    assert len(np.unique(truth[:, 3:], axis=0)) > 1
