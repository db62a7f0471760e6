# PointMixup, on the input.
model:
  class_path: lightning_pcaug.CutMixModule
  init_args:
    mixer:
      class_path: lightning_pcaug.PointMixup
with:
  paper:
    data:
      init_args:
        batch_size: 16
    trainer:
      max_epochs: 500
