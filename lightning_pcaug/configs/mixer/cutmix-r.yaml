# PointCutMix-R: random points are replaced.
model:
  class_path: lightning_pcaug.CutMixModule
  init_args:
    mixer:
      class_path: lightning_pcaug.PointCutMix
      init_args:
        mode: random
with:
  paper:
    data:
      init_args:
        batch_size: 16
    trainer:
      max_epochs: 300
