# PointWOLF, without AugTune.
model:
  init_args:
    transforms:
      - class_path: lightning_pcaug.PointWOLF
      - class_path: lightning_pcaug.ScaleAndShift
