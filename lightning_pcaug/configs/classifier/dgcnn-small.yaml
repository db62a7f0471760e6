# A narrow DGCNN, for experiments that take minutes on a CPU.
model:
  init_args:
    classifier:
      class_path: lightning_pcaug.DGCNN
      init_args:
        k: 10
        widths: [32, 32, 64]
        embedding: 384
        mean_pooling: false
        head_widths: [256]
    transforms:
      - class_path: lightning_pcaug.ScaleAndShift
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.008
        weight_decay: 0.05
    lr_warmup: 0.05
    label_smoothing: 0.2
with:
  segmentation:
    model:
      init_args:
        classifier:
          class_path: lightning_pcaug.DGCNNSegmenter
          init_args:
            k: 10
            width: 32
            embedding: 256
            head_widths: [128, 64]
            dropout: 0.2
            align: false
