# SageMix. For PointNet the paper has --model.mixer.sigma 2.
model:
  class_path: lightning_pcaug.CutMixModule
  init_args:
    mixer:
      class_path: lightning_pcaug.SageMix
with:
  paper:
    model:
      init_args:
        label_smoothing: 0.0
    data:
      init_args:
        batch_size: 32
    trainer:
      max_epochs: 500
