"""`pcaug info`."""

from importlib.metadata import version

from lightning_pcaug.cli.parser import CommandParser


def run_info(argv: list[str]) -> None:
    CommandParser("info", description="Prints what was built.").parse(argv)
    from lightning_pcaug.ops import build_report

    for name, value in {"lightning_pcaug": version("lightning_pcaug"), **build_report()}.items():
        print(f"{name}: {value}")
