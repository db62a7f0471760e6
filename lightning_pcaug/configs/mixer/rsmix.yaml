# RSMix.
model:
  class_path: lightning_pcaug.CutMixModule
  init_args:
    mixer:
      class_path: lightning_pcaug.RSMix
with:
  paper:
    model:
      init_args:
        transforms: []
    data:
      init_args:
        batch_size: 32
    trainer:
      max_epochs: 500
