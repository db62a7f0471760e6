"""`pcaug export` and `export_model`."""

import io
import json
import lzma
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import lightning_pcaug as pc
from lightning_pcaug.cli.commands import export
from lightning_pcaug.models import pointnet2, pointnext
from tests.cli.conftest import TINY_NET, run_fit
from tests.parts import TinyNet, build_loader, build_narrow_generator, build_shapes, build_trainer

TINY_DELA = {"widths": [8, 16], "depths": [1, 0], "k": 4, "position_widths": [8]}
NETWORKS = {
    "pointnet": lambda: pc.PointNet(8, 6),
    "dgcnn": lambda: pc.DGCNN(8, 6, k=8, widths=[8, 16], embedding=32, head_widths=[16]),
    "pointnet2": lambda: pc.PointNet2(8, 6, multi_scale=True, centres=(48, 16)),
    "pointnext": lambda: pc.PointNeXt(8, 6, width=8, height=True),
    "dela": lambda: pc.DeLA(8, 6, embedding=32, head_widths=[16], strides=[1, 4], **TINY_DELA),
    "rscnn": lambda: pc.RSCNN(8, 6, centres=(48, 16)),
}
# A None in sys.modules makes the import fail, as if the package were not installed.
STANDALONE_SCRIPT = """
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["lightning_pcaug", "lightning", "tests"]))
import numpy, onnxruntime, torch

def load_network(path):
    if path.suffix == ".pt2":
        program = torch.export.load(path).module()
        return lambda points: program(torch.tensor(points)).detach().numpy()
    session = onnxruntime.InferenceSession(path)
    return lambda points: session.run(["logits"], {"points": points})[0]

for path in map(Path, sys.argv[1:]):
    network, batches = load_network(path), numpy.split(numpy.load("points.npy"), [1])
    numpy.save(f"{path}.npy", numpy.concatenate([network(batch) for batch in batches]))
"""


def build_module(network=None, cls=pc.ClassificationModule, **options):
    module = cls(TinyNet(8) if network is None else network, **options)
    module.preprocessing = {"num_points": 24}
    return module


def run_export(path, points):
    if Path(path).suffix == ".pt2":
        return torch.export.load(path).module()(points)
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {"points": points.numpy()})[0])


def read_metadata(path):
    if Path(path).suffix == ".onnx":
        return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    extra = {"metadata.json": ""}
    torch.export.load(path, extra_files=extra)
    return json.loads(extra["metadata.json"])


@pytest.fixture(params=["model.onnx", "model.pt2"])
def path(request):
    return Path(request.param)


@pytest.fixture
def _shallow_networks(monkeypatch):
    """Export time is proportional to the number of layers, so repeat each kind only twice."""
    monkeypatch.setattr(pointnext, "STAGE_COUNT", 2)
    scales = [(0.2, 8, [8, 16]), (0.4, 16, [8, 16])], [(0.8, 16, [16, 32])]
    monkeypatch.setattr(pointnet2, "MULTI_SCALE", scales)
    monkeypatch.setattr(pointnet2, "SINGLE_SCALE", [level[-1:] for level in scales])


@pytest.mark.usefixtures("_shallow_networks")
def test_every_network_runs_without_this_package():
    data = build_shapes(num_points=96, normals=True, train_per_class=2, val_fraction=0)
    data.setup("test")
    points, expected = next(iter(data.test_dataloader()))[0][:6], {}
    np.save("points.npy", points)
    for name, network in NETWORKS.items():
        module = pc.ClassificationModule(network())
        for norm in (m for m in module.modules() if isinstance(m, nn.BatchNorm1d)):
            # The statistics converge in two steps, and negative weights turn maxima into minima.
            norm.momentum = 0.9
            if norm.affine:
                nn.init.uniform_(norm.weight, -1, 2)
        build_trainer(limit_val_batches=0).fit(module, data)
        for suffix in [".onnx", *[".pt2"] * (name == "rscnn")]:
            pc.export_model(module, name + suffix)
            expected[name + suffix] = module.eval()(points).detach().numpy()
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT, *expected], check=True)
    for file, logits in expected.items():
        assert logits.std(0).mean() > 0.02, file
        assert np.load(f"{file}.npy") == pytest.approx(logits, abs=1e-3), file


SEGMENTERS = {
    "pointnet": lambda: pc.PointNetSegmenter(5, 3),
    "dgcnn": lambda: pc.DGCNNSegmenter(5, 3, k=4, width=8, embedding=16, head_widths=[8, 8]),
    "pointnet2": lambda: pc.PointNet2Segmenter(5, 3, centres=(16, 8)),
    "pointnext": lambda: pc.PointNeXtSegmenter(5, 3, width=4, normalise=True),
    "dela": lambda: pc.DeLASegmenter(5, 3, head_width=8, **TINY_DELA),
}


@pytest.mark.usefixtures("_shallow_networks")
@pytest.mark.parametrize("name", SEGMENTERS)
def test_every_segmenter_gives_its_logits_in_onnx(name):
    module = build_module(SEGMENTERS[name]()).eval()
    module.task.label_metadata = {
        "part_names": list("abcde"),
        "category_parts": [[0], [1, 2], [3, 4]],
    }
    pc.export_model(module, "model.onnx")
    points, category = torch.rand(3, 24, 3), torch.arange(3)
    inputs = {"points": points.numpy(), "category": category.numpy()}
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    assert logits == pytest.approx(module(points, category).detach().numpy(), abs=1e-4)
    assert read_metadata("model.onnx")["part_codes"] == [0, 1, 2, 3, 4]


def test_a_module_that_refocuses_needs_without_refocus():
    module, points = build_module(refocus=True).eval(), torch.rand(3, 24, 3)
    with pytest.raises(ValueError, match="without_refocus"):
        pc.export_model(module, "model.pt2")
    assert not list(Path().iterdir())
    pc.export_model(module, "model.pt2", without_refocus=True)
    torch.testing.assert_close(run_export("model.pt2", points), module(points))


@pytest.mark.parametrize("normalise", [True, False])
def test_the_manuals_recipe_for_a_z_up_file_agrees_with_predict(normalise):
    rng, columns = np.random.default_rng(0), ["x", "y", "z", "nx", "ny", "nz", "intensity"]
    for index in range(12):
        directory = Path("scans", ["tall", "wide"][index % 2])
        directory.mkdir(parents=True, exist_ok=True)
        # Millimetres at a survey position, with raw intensity. One file has too few points.
        scan = rng.random((200 if index else 20, 7))
        scan[:, :3] = 1e5 + scan[:, :3] * [[300, 500, 900], [900, 500, 300]][index % 2]
        scan[:, 6] *= 65535
        np.save(directory / f"{index}.npy", scan)
    settings = {"normals": True, "features": ["intensity"], "normalise": normalise}
    data = pc.FolderDataModule(
        "scans", num_points=32, batch_size=4, up="z", columns=columns, **settings
    )
    module = pc.ClassificationModule(nn.Sequential(pc.PooledPointwise(7, 16), nn.Linear(16, 2)))
    build_trainer().fit(module, data)
    pc.export_model(module, "model.onnx")

    page = (Path(__file__).parents[2] / "docs/export.md").read_text()
    (recipe,) = (x for x in re.findall(r"(?s)```python\n(.*?)```", page) if "def prepare" in x)
    exec(recipe, namespace := {})
    metadata = read_metadata("model.onnx")
    assert metadata["preprocessing"]["statistics"]["scale"][6] > 10_000
    for file, class_name, confidence in pc.predict_files(module, "scans"):
        cloud = namespace["prepare_cloud"](np.load(file), metadata["preprocessing"], "z")
        probabilities = run_export("model.onnx", torch.from_numpy(cloud[None]))[0].softmax(0)
        assert metadata["class_names"][probabilities.argmax()] == class_name
        assert probabilities.max().item() == pytest.approx(confidence, abs=1e-5)


class Sampling(nn.Module):
    def forward(self, points):
        start = (points[:, 0, 0] * 1000).long()
        return pc.farthest_point_sample(points, 512, start).float()


def test_sampling_is_one_loop_that_matches_the_kernel():
    exported = pc.export_model(build_module(Sampling()), "model.onnx", num_points=600)
    assert exported.path.stat().st_size < 50_000
    # A coarse grid has many exact ties and duplicate points.
    points = torch.randint(-3, 4, (5, 600, 3)).float()
    assert torch.equal(run_export("model.onnx", points), Sampling()(points))


class Ball(nn.Module):
    def forward(self, points):
        return pc.ball_query(points, points[:, :1], 0.2, 3)[:, 0].float()


def test_a_point_on_the_boundary_of_a_ball_is_inside():
    pc.export_model(build_module(Ball()), "model.onnx", num_points=3)
    points = torch.tensor([[[0, 0, 0], [0.3, 0, 0], [0, 0.2, 0]]])
    assert run_export("model.onnx", points).tolist() == Ball()(points).tolist() == [[0, 2, 0]]


def test_the_command_writes_the_checkpoints_logits_and_metadata(path, capsys):
    checkpoint = run_fit("cutmix-k", flags=[TINY_NET]) / "checkpoints/last.ckpt"
    export.run_export(["--ckpt_path", str(checkpoint), "--output", f"new/{path}"])
    assert "[batch, 24, 3]" in capsys.readouterr().out
    module = pc.ClassificationModule.load_from_checkpoint(checkpoint).eval()
    for size in 1, 2, 300:
        points = torch.randn(size, 24, 3)
        torch.testing.assert_close(run_export(f"new/{path}", points), module(points))
    assert read_metadata(f"new/{path}") == {
        "class_names": build_shapes().class_names,
        "channels": ["x", "y", "z"],
        "preprocessing": module.preprocessing,
    }
    assert list(Path("new").iterdir()) == ["new" / path]


def test_a_checkpoint_of_format_1_exports_with_all_its_settings():
    stored = Path(__file__).parents[1] / "modules/stored/format-1-pointnet+pointaugment.ckpt.xz"
    Path("old.ckpt").write_bytes(lzma.decompress(stored.read_bytes()))
    pc.export_model("old.ckpt", "model.pt2", num_points=50)
    expected = {"num_points": 50, "normalise": True, "sampling": "format-1"}
    assert read_metadata("model.pt2")["preprocessing"].items() >= expected.items()


class Swapped(pc.ClassificationModule):
    def forward(self, clouds):
        return super().forward(clouds[..., [0, 2, 1]]) * 2


def test_an_overridden_forward_and_hooks_are_exported_and_the_module_is_not_modified(path):
    module, points = build_module(cls=Swapped), torch.randn(3, 24, 3)
    module.classifier.register_forward_hook(lambda *call: call[-1] + 1)
    module.class_names = [f'Stuhl "ü" {k},\n' for k in range(8)]
    pc.export_model(module, path)
    assert all(m.training for m in module.modules())
    assert read_metadata(path)["class_names"] == module.class_names
    torch.testing.assert_close(run_export(path, points), module.eval()(points))


def test_no_generator_training_cloud_or_directory_name_is_in_the_file(path):
    module = build_module(cls=pc.AdversarialModule, generator=build_narrow_generator())
    build_trainer().fit(module, build_loader())
    module.register_buffer("memory", torch.randn(100), persistent=False)
    module.unregistered = torch.randn(100)
    pc.export_model(module, path)
    content = path.read_bytes()
    if path.suffix == ".pt2":
        archive = zipfile.ZipFile(io.BytesIO(content))
        content = b"".join(map(archive.read, archive.namelist()))

    def contains_tensor(tensor):
        return tensor.detach().numpy().tobytes() in content

    assert contains_tensor(module.classifier.head[1].weight)
    private = [w for w in module.generator.parameters() if w.ndim > 1]
    assert not any(map(contains_tensor, [*private, module.memory, module.unregistered]))
    assert str(Path(__file__).parents[2]).encode() not in content


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.double(),
        lambda network: network.bfloat16(),
        lambda network: torch.compile(network, backend="eager"),
    ],
    ids=["float64", "bfloat16", "compiled"],
)
def test_a_cast_or_compiled_network_becomes_a_plain_float32_one(change):
    network = nn.Sequential(pc.EdgeConv(3, 8, k=4), pc.PooledPointwise(8, 8))
    module, points = build_module(change(network)), torch.randn(3, 24, 3)
    dtype = next(module.parameters()).dtype
    pc.export_model(module, "model.pt2")
    assert next(module.parameters()).dtype == dtype
    torch.testing.assert_close(run_export("model.pt2", points), network.float().eval()(points))


class PostprocessedNet(TinyNet):
    def __init__(self, postprocess):
        super().__init__(8)
        self.postprocess = postprocess

    def forward(self, points):
        return self.postprocess(super().forward(points), points)


@pytest.mark.parametrize(
    ("postprocess", "message"),
    [
        (lambda y, x: y + 0.002 * torch.compiler.is_exporting(), "differ .* by 0.002"),
        (lambda y, x: y + (1 if x.shape[0] == 1 else 0), "by 1 in a batch of 1"),
        (lambda y, x: y * (torch.nan if torch.compiler.is_exporting() else 1), "by nan"),
        (lambda y, x: y + torch.rand_like(y), "random numbers"),
        (lambda y, x: y * torch.inf, "NaN or infinity"),
        (lambda y, x: (y, x), "logits alone"),
        (lambda y, x: y.squeeze(), "batch axis"),
        (lambda y, x: y.view(len(x), -1), r"len\(x\)"),
        (lambda y, x: y if y.sum() > 0 else -y, "tensor's values"),
        (lambda y, x: y + pc.emd(x, -x)[:, None], "only with this package"),
    ],
)
def test_a_network_that_cannot_be_reproduced_leaves_no_file(postprocess, message):
    with pytest.raises(ValueError, match=message):
        pc.export_model(build_module(PostprocessedNet(postprocess)), "model.pt2")
    assert not list(Path().iterdir())


def test_onnx_is_checked_too_and_names_an_operator_that_it_lacks():
    with pytest.raises(ValueError, match="differ"):
        pc.export_model(
            build_module(PostprocessedNet(lambda y, x: y + torch.compiler.is_exporting())),
            "model.onnx",
        )
    with pytest.raises(ValueError, match=r"(?s)\.pt2 file may work.*digamma"):
        pc.export_model(
            build_module(PostprocessedNet(lambda y, x: (y.abs() + 1).digamma())), "model.onnx"
        )
    assert not list(Path().iterdir())


def test_a_rounding_tie_is_counted_and_is_not_an_error():
    seen = []

    def differ_on_one_cloud(logits, points):
        if torch.compiler.is_exporting():
            return logits + (points[:, :1, 0] == seen[0])
        seen.append(float(points[0, 0, 0]))
        return logits

    exported = pc.export_model(build_module(PostprocessedNet(differ_on_one_cloud)), "model.pt2")
    assert exported.ties == 1
    assert exported.difference < 1e-3


def test_a_module_with_an_unknown_input_shape_requires_it():
    module = pc.ClassificationModule(nn.Sequential(pc.PooledPointwise(4, 8)))
    with pytest.raises(ValueError, match="pass num_points"):
        pc.export_model(module, "model.pt2")
    with pytest.raises(ValueError, match="pass num_points or in_channels"):
        pc.export_model(module, "model.pt2", 40)
    assert pc.export_model(module, "model.pt2", 40, 4).cloud_shape == (40, 4)
    expected = {"class_names": None, "channels": None, "preprocessing": {"num_points": 40}}
    assert read_metadata("model.pt2") == expected


def test_invalid_arguments_are_rejected_before_the_checkpoint_is_read(monkeypatch):
    Path("mine.onnx").write_text("mine")
    with pytest.raises(FileExistsError, match="name a new file"):
        pc.export_model("absent.ckpt", "mine.onnx")
    assert Path("mine.onnx").read_text() == "mine"
    with pytest.raises(ValueError, match=r"\.onnx, or in \.pt2"):
        pc.export_model("absent.ckpt", "model.pt")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ValueError, match="needs onnxruntime: install the onnx extra"):
        pc.export_model("absent.ckpt", "model.onnx")


def test_a_file_created_during_the_export_is_kept():
    def write_file(logits, _):
        Path("model.pt2").write_text("theirs")
        return logits

    with pytest.raises(FileExistsError):
        pc.export_model(build_module(PostprocessedNet(write_file)), "model.pt2")
    assert Path("model.pt2").read_text() == "theirs"


def test_a_class_that_is_not_imported_needs_trust(tmp_path_factory, monkeypatch):
    library = tmp_path_factory.mktemp("library")
    (library / "elsewhere.py").write_text(
        "import lightning_pcaug\nclass Module(lightning_pcaug.ClassificationModule): pass"
    )
    monkeypatch.syspath_prepend(library)
    run = run_fit("pointnet", flags=["--model=elsewhere.Module", TINY_NET])
    monkeypatch.delitem(sys.modules, "elsewhere")
    flags = ["--ckpt_path", str(run / "checkpoints/last.ckpt"), "--output=model.pt2"]
    with pytest.raises(ValueError, match="trust"):
        export.run_export(flags)
    export.run_export([*flags, "--trust_checkpoint=true"])
    assert Path("model.pt2").is_file()
    sys.modules.pop("elsewhere")


def test_help_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; from lightning_pcaug.cli import main"
    command = [sys.executable, "-c", f"{code}; main(['export', '--help'])"]
    assert "--output" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
