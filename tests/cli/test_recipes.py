"""The presets follow their authors' recipes."""

import h5py
import numpy as np
import pytest
import torch

import lightning_pcaug
from tests.cli.conftest import TINY, configure
from tests.data.test_scanobjectnn import write_scanobjectnn


def test_pointnext_reads_heights_that_hold_the_size_on_scanobjectnn(tmp_path):
    root = write_scanobjectnn(tmp_path / "scans")
    sizes = np.array([1, 2, 4, 8], np.float32)
    with h5py.File(root / "h5_files/main_split/test_objectdataset.h5", "r+") as file:
        file["data"][:] = file["data"][0] * sizes[:, None, None]
    flags = [f"--data.root={root}", "--data.variant=OBJ_BG", "--data.num_points=32"]
    configuration = configure("--config=scanobjectnn", *flags)
    configuration.datamodule.setup("test")
    ((points, _),) = configuration.datamodule.test_dataloader()
    (level,) = configuration.module.classifier.encode(points, depth=0)
    heights = level.features[..., 3].amax(1)
    assert (heights / heights[0]).tolist() == pytest.approx(sizes.tolist(), rel=1e-4)
    assert level.xyz.norm(dim=2).amax(1).tolist() == pytest.approx([1] * 4)
    assert torch.equal(level.features[..., :3], level.xyz)


@pytest.mark.parametrize("method", ["conventional", "sinpoint"])
def test_pointnext_decays_no_norm_or_bias(method):
    flags = ["--config=pointnext", f"--config={method}", "--model.scheduler=null"]
    module = configure(*flags, *TINY).module
    configured = module.configure_optimizers()
    is_adversarial = isinstance(module, lightning_pcaug.AdversarialModule)
    optimizer = configured[0][0] if is_adversarial else configured["optimizer"]
    decays = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert decays == {
        parameter: 0 if name.endswith(("bias", "norm.weight")) else 0.05
        for name, parameter in module.classifier.named_parameters()
    }


def test_pointnext_on_shapenetpart_has_normals_and_its_batch_size_and_length():
    configuration = configure("--config=shapenetpart", "--config=pointnext")
    assert configuration.module.classifier.stem.in_features == 7  # xyz, normal and height
    assert (configuration.datamodule.batch_size, configuration.config["trainer"]["max_epochs"]) == (
        8,
        300,
    )


def test_sinpoint_clips_gradients():
    configuration = configure("--config=dgcnn", "--config=sinpoint", *TINY)
    assert configuration.module.gradient_clip_val == 1
