# Random scale and shift, then a uniform 3D rotation: the "SO(3)" training protocol.
model:
  init_args:
    transforms:
      - class_path: lightning_pcaug.ScaleAndShift
      - class_path: lightning_pcaug.RandomRotation
