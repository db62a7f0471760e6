"""`pcaug predict`."""

import argparse
from pathlib import Path

import yaml

from lightning_pcaug.atomic import check_output_paths
from lightning_pcaug.cli.own_checkpoint import add_own_checkpoint_flags, load_checkpoint_module
from lightning_pcaug.cli.parser import CommandParser
from lightning_pcaug.config.process import import_lightning


def run_predict(argv: list[str]) -> None:
    args = _build_parser().parse(argv)
    if args.embeddings and args.embeddings.suffix != ".npz":
        raise ValueError(f"--embeddings must name a file that ends in .npz, got {args.embeddings}")
    # A segmenter may write into an existing directory, and checks each file in it.
    is_directory = args.output is not None and args.output.is_dir()
    check_output_paths(None if is_directory else args.output, args.embeddings, args.picture)
    import_lightning()
    from lightning_pcaug.evaluation.loading import get_default_device, get_file_settings
    from lightning_pcaug.evaluation.prediction import stream_predictions
    from lightning_pcaug.evaluation.prediction_files import write_predictions
    from lightning_pcaug.evaluation.segmented_files import write_segmented_files
    from lightning_pcaug.protocol import ModelAdapter

    model = ModelAdapter(load_checkpoint_module(args).to(get_default_device()))
    options = {
        name: getattr(args, name) for name in ("up", "columns", "input_scale", "allow_out_of_range")
    }
    if model.task.labels_each_point:
        if args.embeddings:
            raise ValueError("--embeddings is for a checkpoint that classifies; this one segments")
        if args.output is None:
            raise ValueError(
                "this checkpoint labels each point: pass --output, a directory or file"
            )
        settings = get_file_settings(model, **options)
        paths = write_segmented_files(
            model, settings, args.paths, args.output, args.category, args.picture
        )
        print(f"Wrote {len(paths)} labelled file(s): {args.output}")
        if args.picture:
            print(f"Picture: {args.picture}")
    else:
        for name in "category", "picture":
            if getattr(args, name):
                raise ValueError(f"--{name} is for a checkpoint that segments; this one classifies")
        check_output_paths(args.output)
        if args.output and args.output.suffix.lower() not in ("", ".csv", ".txt"):
            raise ValueError(
                f"this checkpoint classifies, so --output must be a .csv file, got {args.output}"
            )
        has_embeddings = args.embeddings is not None
        results = stream_predictions(model.module, args.paths, embeddings=has_embeddings, **options)
        write_predictions(results, args.output, args.embeddings)
        if args.output:
            print(f"Wrote {args.output}")


def _build_parser() -> CommandParser:
    parser = CommandParser(
        "predict", description="Classifies files, to CSV; or labels their points."
    )
    parser.add_argument("paths", nargs="+", help="mesh or point files, and directories of them")
    parser.add_argument("--ckpt_path", required=True, help="the checkpoint")
    parser.add_argument(
        "--output",
        type=Path,
        help="a new CSV file, by default the terminal; for parts, a directory or, for one input, "
        "a new file",
    )
    parser.add_argument(
        "--category", help="for parts: the files' category, if no directory names it"
    )
    parser.add_argument(
        "--picture", type=Path, help="for parts: a new image file, of the only input from above"
    )
    parser.add_argument(
        "--embeddings", type=Path, help="a new .npz file, for each file's pooled features"
    )
    parser.add_argument(
        "--up", choices="xyz", help="the files' up axis, if not the training data's"
    )
    parser.add_list_flag(
        "columns",
        help="such as x,y,z,intensity, for files that name none, if not the training data's",
    )
    parser.add_argument(
        "--input_scale",
        type=_parse_input_scale,
        help="factors to the training data's units, such as '{xyz: 0.001, intensity: 257}'",
    )
    parser.add_boolean_flag(
        "allow_out_of_range",
        "use files that are far outside the training data's range, with a warning",
    )
    add_own_checkpoint_flags(parser)
    parser.add_checkpoint_flags()
    return parser


def _parse_input_scale(text: str) -> dict[str, float]:
    try:
        return {str(name): float(factor) for name, factor in yaml.safe_load(text).items()}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"expected names with factors, such as '{{xyz: 0.001}}', got {text!r}"
        ) from None
