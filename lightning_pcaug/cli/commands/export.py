"""`pcaug export`."""

from pathlib import Path

from lightning_pcaug.cli.own_checkpoint import add_own_checkpoint_flags, load_checkpoint_module
from lightning_pcaug.cli.parser import CommandParser
from lightning_pcaug.config.process import import_lightning


def run_export(argv: list[str]) -> None:
    args = _build_parser().parse(argv)
    import_lightning()
    from lightning_pcaug.evaluation import export_model

    exported = export_model(
        load_checkpoint_module(args),
        args.output,
        args.num_points,
        args.in_channels,
        without_refocus=args.without_refocus,
    )
    shape, megabytes = ", ".join(map(str, exported.cloud_shape)), args.output.stat().st_size / 1e6
    print(f"Wrote {args.output} ({megabytes:.3g} MB), for [batch, {shape}] points.")
    print(f"On sample clouds, its logits are within {exported.difference:.1e} of the checkpoint's.")
    if exported.ties:
        print(f"{exported.ties} agreed only after a perturbation broke a tie between neighbours.")
    print("Sampling, the up axis and feature scaling are in its metadata, not in its graph.")


def _build_parser() -> CommandParser:
    parser = CommandParser(
        "export",
        description="Exports a checkpoint's network to a file that runs without this package, "
        "for any batch size, and verifies its logits.",
    )
    parser.add_argument("--ckpt_path", required=True, help="the checkpoint")
    parser.add_argument(
        "--output", type=Path, required=True, help="a new .onnx file, or .pt2 for torch.export"
    )
    parser.add_argument("--num_points", type=int, help="points per cloud, if not as in training")
    parser.add_argument("--in_channels", type=int, help="channels per point, if not as in training")
    parser.add_boolean_flag(
        "without_refocus", "export the plain network of a checkpoint that refocuses, unlike predict"
    )
    add_own_checkpoint_flags(parser)
    parser.add_checkpoint_flags()
    return parser
