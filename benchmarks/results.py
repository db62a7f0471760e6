"""The studies behind docs/results.md: python -m benchmarks.results --root DIR STUDY ...

Run it again to resume. Other flags are passed on to `pcaug study`.
"""

import argparse
import json

from lightning_pcaug.cli import main as pcaug


def build_specification(class_path: str, **arguments: object) -> dict[str, object]:
    return {"class_path": class_path, "init_args": arguments}


def format_flag(setting: str, value: object) -> str:
    return f"'{setting}={json.dumps(value)}'"


def format_component(setting: str, class_path: str, **arguments: object) -> str:
    """Return an alternative's flag that replaces a whole component."""
    return format_flag(setting, build_specification(class_path, **arguments))


def build_protocol(points: int, epochs: int, network: str = "dgcnn-small") -> list[str]:
    """Return flags that validate only after the last epoch, so that no epoch is selected."""
    length = [f"--trainer.max_epochs={epochs}", f"--trainer.check_val_every_n_epoch={epochs}"]
    return [f"--config={network}", f"--data.num_points={points}", *length]


TENTH = ["--data.val_fraction=0.2", "--data.train_fraction=0.125"]
# As many training shapes, and all the others for validation.
LARGE_VALIDATION = "--data.val_fraction=0.9"
SCARCE = [*build_protocol(128, 120), *TENTH]
MIXERS = ["cutmix-r", "cutmix-k", "cutmix-s", "pointmixup", "rsmix", "sagemix", "wolfmix"]
RANDOM = format_component("model.generator", "RandomDeformation", matrix=0.24, displacement=0.045)
SGD = format_component(
    "model.optimizer", "torch.optim.SGD", lr=0.1, momentum=0.9, weight_decay=1e-4
)
AVERAGED = format_component(
    "trainer.callbacks", "EMAWeightAveraging", decay=0.99, update_every_n_steps=4
)
GENTLE = "model.transforms.low=0.8 model.transforms.high=1.25 model.transforms.shift=0.1"
CHANGES = [
    "model.lr_warmup=0",
    "model.clean_finish=0.15",
    AVERAGED,
    "data.pool_points=160",
    f"model.transforms=[] model.transforms+=ScaleAndShift {GENTLE}",
    "model.mixer.p=1",
    "model.mixer.beta=0.3",
]
TOGETHER = "model.lr_warmup=0 model.clean_finish=0.15"
SHEAR = build_specification("RandomDeformation", matrix=0.2, displacement=0.0, drop=0.25)
SINGLE_PASS = [
    build_specification("SinPoint"),
    build_specification("RandomDeformation", matrix=0.2, displacement=0.0),
]
UNCLIPPED_SINPOINT = "sinpoint model.gradient_clip_val=null"
COMPOSITIONS = [
    "conventional",
    "cutmix-k",
    "robust",
    *(f"robust model.feature_weight={weight}" for weight in (0, 40)),
    "robust model.feature_weight=0 data.pool_points=256",
    "with PointWOLF: robust "
    + format_component(
        "model.generator",
        "Compose",
        transforms=[build_specification("PointWOLF"), build_specification("SinPoint"), SHEAR],
    ),
    "shear alone: robust "
    + format_component(
        "model.generator", "RandomDeformation", matrix=0.24, displacement=0.0, drop=0.0
    ),
    f"cutmix-r {UNCLIPPED_SINPOINT}",
    f"PointWOLF and RSMix: rsmix {UNCLIPPED_SINPOINT} "
    + format_component("model.generator", "PointWOLF"),
    "one pass: cutmix-r "
    + format_flag("model.transforms", [*SINGLE_PASS, build_specification("ScaleAndShift")]),
    "cutmix-r model.refocus_drop=0.75",
    "cutmix-r model.refocus_drop=0.75 model.refocus=true",
    "pointwolf cutmix-r model.refocus_drop=0.4",
]
SMOOTHING = "--model.label_smoothing=0.2"
ROTATION_AND_JITTER = format_flag(
    "model.transforms", [build_specification("RotateUp"), build_specification("Jitter")]
)
WARP, FLIP = build_specification("SmoothWarp"), build_specification("RandomFlip")
GENERATOR_ARMS = [
    "conventional",
    "edgeconv-augment",
    "perplexity 3: edgeconv-augment model.generator.perplexity=3",
    f"warp: edgeconv-augment {format_flag('model.generator', WARP)}",
    "warp and flip: edgeconv-augment "
    + format_component("model.generator", "Compose", transforms=[WARP, FLIP]),
]
WARPED_SHEAR = format_component(
    "model.generator", "SymmetryGenerator", transforms=[WARP, SHEAR], perplexity=3
)
MILD_SHEAR = build_specification("RandomDeformation", matrix=0.15, displacement=0.0, drop=0.25)
ROBUST_ARMS = [
    "robust",
    f"symmetries: cutmix-r edgeconv-augment {WARPED_SHEAR}",
    f"two mixers: cutmix-r edgeconv-augment {WARPED_SHEAR} model.transforms+=RSMix",
    "flip: robust "
    + format_component(
        "model.generator", "Compose", transforms=[build_specification("SinPoint"), SHEAR, FLIP]
    ),
    "less mixing: cutmix-r edgeconv-augment model.mixer.p=0.25 "
    + format_component("model.generator", "SymmetryGenerator", transforms=[WARP, MILD_SHEAR]),
]
POINTNET_ARMS = [
    f"rotation and jitter: {ROTATION_AND_JITTER}",
    "published edgeconv: none edgeconv-augment published-loss",
    "published pointaugment: none pointaugment published-loss",
    "conventional",
    "none",
    "cutmix-k",
    "edgeconv alone: none edgeconv-hardness",
    "pointaugment alone: none pointaugment",
    "edgeconv-hardness",
    "pointaugment",
    f"random deformation: edgeconv-hardness {RANDOM}",
    "cutmix-r",
    "cutmix-s",
    *GENERATOR_ARMS[1:],
]
SCENES = ["--config=scenes", "--data.ignore_label=0", "--robustness=false"]
SCENES += ["--trainer.check_val_every_n_epoch=24"]
SCENE_ARMS = ["none", "geometric: ", "mix3d"]
STUDIES = {
    "aerial": [*SCENES, "--data.part_names={3: low, 4: low}", "--vary", *SCENE_ARMS],
    "driving": [
        *(*SCENES, "--data.noise_classes=[]", "--data.features=[intensity]"),
        *("--data.grid_size=0.2", "--vary", *SCENE_ARMS, "polarmix", "lasermix"),
    ],
    "recipe": [
        *(*SCARCE, "--config=cutmix-k", "--test=false", "--vary", "default: ", SGD),
        *(f"model.optimizer.lr=0.002 {change}" for change in ["", *CHANGES]),
        *(TOGETHER, f"{TOGETHER} model.optimizer.weight_decay=0.2"),
    ],
    "scarce": [
        *(*SCARCE, "--vary", "none", "conventional", "pointwolf", *MIXERS),
        *("pointaugment", "edgeconv-hardness", f"random deformation: edgeconv-hardness {RANDOM}"),
        *("manifold-mixup", UNCLIPPED_SINPOINT, "adaptpoint", "robust"),
    ],
    "pointnext": [*build_protocol(128, 120, "pointnext"), *TENTH, "--vary", "conventional"],
    "compositions": [*SCARCE, "--test=false", "--seeds=0", "--vary", *COMPOSITIONS],
    "parts": [
        *("--config=shapenetpart", *build_protocol(128, 30), "--data.train_fraction=0.1"),
        *("--vary", "none", "conventional", "cutmix-k", "edgeconv-hardness"),
    ],
    "full": [
        *(*build_protocol(96, 60), "--data.batch_size=64"),
        *("--vary", "none", "conventional", "cutmix-r", "cutmix-k", "edgeconv-hardness"),
    ],
    "quick": ["--config=quick"],
    "generators": [
        *build_protocol(128, 120),
        LARGE_VALIDATION,
        "--vary",
        *GENERATOR_ARMS,
        *ROBUST_ARMS,
    ],
    "pointnet-scarce": [
        *(
            *build_protocol(128, 60, "pointnet"),
            LARGE_VALIDATION,
            SMOOTHING,
            "--vary",
            *POINTNET_ARMS,
        ),
    ],
    "dgcnn-scarce": [
        *(*build_protocol(128, 60, "dgcnn"), LARGE_VALIDATION),
        *("--vary", "conventional", "cutmix-r", "cutmix-k", "cutmix-s"),
    ],
    # These need a GPU. All arms of a paper share its batch size, epochs and training split.
    "paper-pointnet": [
        *(*build_protocol(1024, 200, "pointnet"), "--data.batch_size=24", "--data.val_fraction=0"),
        *(SMOOTHING, "--vary", *POINTNET_ARMS),
    ],
    "paper-dgcnn": [
        *(*build_protocol(1024, 300, "dgcnn"), "--data.batch_size=16", "--data.val_fraction=0"),
        *("--vary", "conventional", "cutmix-k", "wolfmix", "cutmix-r"),
    ],
    "precision": [
        *("--data.num_points=1024", "--trainer.max_epochs=60"),
        *("--trainer.check_val_every_n_epoch=60", "--test=false"),
        *("--data.val_fraction=0.5", "--data.train_fraction=0.2"),
        *("--vary", "trainer.precision", "32", "bf16-mixed"),
        *("--vary", "pointnet+cutmix-k", "dgcnn+cutmix-k", "pointnet+edgeconv-augment"),
    ],
}


def select_arms(study: list[str], labels: list[str] | None) -> list[str]:
    """Return the study's flags, with only the `labels` of its last `--vary`."""
    if labels is None:
        return study
    start = len(study) - study[::-1].index("--vary")
    arms = {arm.partition(": ")[0]: arm for arm in study[start:]}
    if unknown := [label for label in labels if label not in arms]:
        raise SystemExit(f"--arms names {unknown}, but the study has {list(arms)}")
    return [*study[:start], *(arms[label] for label in labels)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--root", required=True, help="the directory of the study's data set")
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--arms", nargs="+", help="run only the alternatives with these labels")
    args, others = parser.parse_known_args()
    for name in args.studies:
        common = [f"--name={name}", f"--data.root={args.root}", "--robustness=true"]
        pcaug(["study", *common, *select_arms(STUDIES[name], args.arms), *others])


if __name__ == "__main__":
    main()
