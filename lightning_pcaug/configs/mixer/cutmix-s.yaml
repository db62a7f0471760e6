# PointCutMix-S, reconstructed: a ball around a salient point is replaced.
model:
  class_path: lightning_pcaug.CutMixModule
  init_args:
    mixer:
      class_path: lightning_pcaug.PointCutMix
      init_args:
        mode: saliency
with:
  paper:
    data:
      init_args:
        batch_size: 16
    trainer:
      max_epochs: 300
