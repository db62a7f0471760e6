"""Run `python main.py fit --config config.yaml --config cutmix-k`."""

from lightning.pytorch.cli import LightningCLI

from lightning_pcaug import PresetParser
from lightning_pcaug.experiments import RunRecorder

if __name__ == "__main__":
    LightningCLI(
        parser_class=PresetParser,  # takes presets, and puts flags above a checkpoint's settings
        trainer_defaults={"callbacks": [RunRecorder()]},  # for `pcaug compare`
    )
