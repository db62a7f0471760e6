# PointMixup on the input, or after the classifier's first or second stage.
model:
  class_path: lightning_pcaug.CutMixModule
  init_args:
    mix_depth: 2
    mixer:
      class_path: lightning_pcaug.PointMixup
      init_args:
        beta: 2.0
with:
  paper:
    data:
      init_args:
        batch_size: 16
    trainer:
      max_epochs: 500
