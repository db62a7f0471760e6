model:
  init_args:
    classifier:
      class_path: lightning_pcaug.PointNet
    transforms:
      - class_path: lightning_pcaug.ScaleAndShift
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.001
        weight_decay: 0.0001
with:
  segmentation:
    model:
      init_args:
        classifier:
          class_path: lightning_pcaug.PointNetSegmenter
