"""Records runs with the imported release: python -m tests.stored.record ARCHIVE.tar.xz

Run it once for each new checkpoint format. An archive of a released format is never regenerated.
"""

import contextlib
import io
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import laspy
import numpy as np
import torch
from lightning.pytorch import Trainer

import lightning_pcaug as pcaug
from lightning_pcaug.cli import main
from tests.cli.conftest import TINY, TINY_NET

NARROW_CLASSIFIER = [
    "--config=dgcnn-small",
    *("--model.classifier.widths=[8,8]", "--model.classifier.embedding=16"),
    "--model.classifier.head_widths=[16]",
]
NARROW_SEGMENTER = [
    *("--config=dgcnn-small", "--config=segmentation"),
    *("--model.classifier.width=8", "--model.classifier.embedding=16"),
    "--model.classifier.head_widths=[16,8]",
]
NARROW_GENERATOR = ["--model.generator.widths=[4,4,8]"]
SHAPES = [*TINY, "--data.num_points=64"]
PARTS = [*SHAPES, "--data.parts=true"]
SCANS = [
    *(flag for flag in TINY if flag.startswith("--trainer")),
    *("--data=FolderDataModule", "--data.root=scans", "--data.num_points=64"),
    *("--data.batch_size=4", "--data.features=[intensity]", "--trainer.max_epochs=8"),
]
TRAINED_RUNS = {
    "classification": [*NARROW_CLASSIFIER, *SHAPES],
    "cutmix": [*NARROW_CLASSIFIER, "--config=cutmix-k", *SHAPES],
    "adversarial": [*NARROW_CLASSIFIER, "--config=edgeconv-hardness", *NARROW_GENERATOR, *SHAPES],
    "adaptpoint": [*NARROW_CLASSIFIER, "--config=adaptpoint", "--model.generator.width=4", *SHAPES],
    "robust": [*NARROW_CLASSIFIER, "--config=robust", *SHAPES],
    "subclass": ["--model=tests.parts.DoubledLoss", "--model.factor=3", TINY_NET, *SHAPES],
    "segmentation-cutmix": [*NARROW_SEGMENTER, "--config=cutmix-k", *PARTS],
    "segmentation-adversarial": [
        *(*NARROW_SEGMENTER, "--config=pointaugment", *NARROW_GENERATOR, *PARTS)
    ],
    "scans-classification": [*NARROW_CLASSIFIER, *SCANS, "--data.normalise=false"],
    "scans-segmentation": [*NARROW_SEGMENTER, *SCANS, "--data.part_labels=classification"],
}
# These networks have millions of weights. Periodic weights that do not train compress to little.
ZERO_RATE = [
    "--model.optimizer=torch.optim.SGD",
    "--model.optimizer.lr=0",
    "--trainer.max_epochs=6",
]
PERIODIC_RUNS = {
    **{name: [f"--config={name}", *SHAPES] for name in ("pointnet2", "rscnn", "pointnext")},
    "pointnext-height": ["--config=pointnext", "--model.classifier.height=true", *SHAPES],
    **{
        f"segmentation-{name}": [f"--config={name}", "--config=segmentation", *PARTS]
        for name in ("pointnet2", "pointnext")
    },
}
STUDY = [TINY_NET, *TINY, "--vary", "conventional", "cutmix-k", "--seeds", "0", "1"]
WEIGHT_PERIOD = 61


def write_scans():
    """Write LAS files in survey units, with raw intensity, an isolated point and flagged points."""
    data = pcaug.SyntheticShapesDataModule(train_per_class=6, test_per_class=2, num_points=200)
    shapes, rng = data.load_shapes(), np.random.default_rng(0)
    for index in np.flatnonzero(shapes.labels < 2):
        xyz = 20.0 * shapes.points[index]
        xyz[0] = (150, 0, 0)
        scan = laspy.create(point_format=6, file_version="1.4")
        scan.header.scales = [0.001] * 3
        scan.xyz = xyz + 1000
        scan.intensity = rng.integers(0, 60, len(xyz))
        scan.classification = np.array([2, 5, 7])[np.digitize(xyz[:, 1], [0, 12])]
        scan.withheld = np.arange(len(xyz)) % 20 == 1
        split = "test" if shapes.is_test[index] else "train"
        path = Path("scans", data.class_names[shapes.labels[index]], split, f"{index}.las")
        path.parent.mkdir(parents=True, exist_ok=True)
        scan.write(path)


def fit_with_periodic_weights(trainer, module, *args, fit=Trainer.fit, **kwargs):
    for weight in module.parameters():
        if weight.dim() > 1:
            period = torch.randn(WEIGHT_PERIOD) / weight[0].numel() ** 0.5
            weight.data.copy_(period[torch.arange(weight.numel()) % WEIGHT_PERIOD].view_as(weight))
    return fit(trainer, module, *args, **kwargs)


def record_run(name, flags):
    """Train and test a run, and save its logits and its predictions for files beside it."""
    main(["fit", *flags, f"--name={name}", f"--trainer.default_root_dir=runs/{name}"])
    (checkpoint,) = Path("runs", name).glob("*/checkpoints/last.ckpt")
    main(["test", f"--ckpt_path={checkpoint}", "--trainer.accelerator=cpu"])
    module = pcaug.ClassificationModule.load_from_checkpoint(checkpoint).eval()
    points = torch.rand(3, 64, len(module.data_channels), generator=torch.Generator()) * 2 - 1
    inputs = [points, torch.tensor([0, 1, 1])] if "segmentation" in name else [points]
    expected = {"inputs": inputs, "logits": module(*inputs).detach()}
    if "segmentation" not in name:
        rows = pcaug.predict_files(module, "scans")
        expected["classes"] = [row.class_name for row in rows]
        expected["confidence"] = torch.tensor([row.confidence for row in rows])
    elif name.startswith("scans"):
        rows = list(pcaug.segment_files(module, "scans"))
        expected["parts"] = torch.from_numpy(np.stack([row.parts for row in rows]))
        expected["confidence"] = torch.from_numpy(np.stack([row.confidence for row in rows]))
    torch.save(expected, f"runs/{name}/expected.pt")


def record_all():
    write_scans()
    for name, flags in TRAINED_RUNS.items():
        record_run(name, flags)
    (pretrained,) = Path("runs/cutmix").glob("*/checkpoints/last.ckpt")
    fine_tuning = [f"--init_from={pretrained}", "--freeze_encoder=true", *SHAPES]
    record_run("fine-tuned", [*fine_tuning, "--data.classes=[cone,torus]"])
    with patch.object(Trainer, "fit", fit_with_periodic_weights):
        for name, flags in PERIODIC_RUNS.items():
            record_run(name, [*flags, *ZERO_RATE, "--trainer.limit_val_batches=0"])
    main(["study", *STUDY, "--robustness=true", "--jobs=1", "--trainer.default_root_dir=studies"])
    tables = {}
    for directory in "runs", "studies":
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["compare", directory, f"--plot={directory}.png"])
        tables[directory] = output.getvalue()
    Path("tables.json").write_text(json.dumps(tables, indent=1))


if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        record_all()
        for figure_path in [*Path().rglob("*.png"), *Path().rglob("*.pdf")]:
            figure_path.unlink()
        shutil.rmtree("lightning_logs", ignore_errors=True)
        with tarfile.open(archive_path, "x:xz") as archive:
            archive.add(".")
