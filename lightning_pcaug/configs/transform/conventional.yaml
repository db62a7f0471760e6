# Random scale and shift, as the classifier presets have it.
model:
  init_args:
    transforms:
      - class_path: lightning_pcaug.ScaleAndShift
