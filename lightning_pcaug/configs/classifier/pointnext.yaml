# PointNeXt-S, with its authors' recipe for each data set.
model:
  init_args:
    classifier:
      class_path: lightning_pcaug.PointNeXt
    transforms:
      - class_path: lightning_pcaug.ScaleAndShift
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.001
        weight_decay: 0.05
    label_smoothing: 0.2
    gradient_clip_val: 1.0
    decay_norms_and_biases: false
with:
  segmentation:
    model:
      init_args:
        classifier:
          class_path: lightning_pcaug.PointNeXtSegmenter
        transforms:
          - class_path: lightning_pcaug.ScaleAndShift
            init_args: {low: 0.8, high: 1.2, shift: 0.0}
        optimizer:
          init_args:
            weight_decay: 0.0001
        label_smoothing: 0.0
  shapenetpart:
    data:
      init_args:
        normals: true
        batch_size: 8
    model:
      init_args:
        classifier:
          init_args:
            normalise: true
        transforms:
          - class_path: lightning_pcaug.ScaleAndShift
            init_args: {low: 0.8, high: 1.2, shift: 0.0}
          - class_path: lightning_pcaug.Jitter
            init_args: {sigma: 0.001, clip: 0.005}
    trainer:
      max_epochs: 300
  scanobjectnn:
    # The network normalises each cloud after taking its heights, which therefore hold its size.
    data:
      init_args:
        normalise: false
    model:
      init_args:
        classifier:
          init_args:
            height: true
            normalise: true
        transforms:
          - class_path: lightning_pcaug.ScaleAndShift
            init_args: {low: 0.9, high: 1.1, shift: 0.0}
          - class_path: lightning_pcaug.RotateUp
        optimizer:
          init_args:
            lr: 0.002
        label_smoothing: 0.3
        gradient_clip_val: 10.0
