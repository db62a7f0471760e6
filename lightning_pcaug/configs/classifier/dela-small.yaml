# A narrow DeLA, for experiments that take minutes on a CPU.
model:
  init_args:
    classifier:
      class_path: lightning_pcaug.DeLA
      init_args:
        widths: [32, 64]
        depths: [2, 2]
        strides: [4, 4]
        k: 12
        position_widths: [16]
        embedding: 256
        head_widths: [256]
        drop_path: 0.0
    transforms:
      - class_path: lightning_pcaug.ScaleAndShift
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.008
        weight_decay: 0.05
    lr_warmup: 0.05
    label_smoothing: 0.2
    decay_norms_and_biases: false
with:
  segmentation:
    model:
      init_args:
        classifier:
          class_path: lightning_pcaug.DeLASegmenter
          init_args:
            widths: [32, 64, 96, 128]
            depths: [2, 2, 2, 2]
            stride: 4
            k: 12
            position_widths: [16]
            head_width: 32
            drop_path: 0.0
