# WOLFMix: PointWOLF, scale and shift, then RSMix.
model:
  class_path: lightning_pcaug.CutMixModule
  init_args:
    mixer:
      class_path: lightning_pcaug.RSMix
    transforms:
      - class_path: lightning_pcaug.PointWOLF
      - class_path: lightning_pcaug.Scale
      - class_path: lightning_pcaug.Shift
with:
  paper:
    data:
      init_args:
        batch_size: 32
    trainer:
      max_epochs: 500
