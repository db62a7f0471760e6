# Random scale and shift, then a uniform rotation about the up axis: the "z" training protocol.
model:
  init_args:
    transforms:
      - class_path: lightning_pcaug.ScaleAndShift
      - class_path: lightning_pcaug.RotateUp
