model:
  init_args:
    classifier:
      class_path: lightning_pcaug.DGCNN
    transforms:
      - class_path: lightning_pcaug.ScaleAndShift
    optimizer:
      class_path: torch.optim.SGD
      init_args:
        lr: 0.1
        momentum: 0.9
        weight_decay: 0.0001
    label_smoothing: 0.2
with:
  segmentation:
    model:
      init_args:
        classifier:
          class_path: lightning_pcaug.DGCNNSegmenter
