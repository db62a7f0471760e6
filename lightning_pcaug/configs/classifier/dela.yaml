# DeLA, with its authors' sizes and optimizer for each kind of data.
model:
  init_args:
    classifier:
      class_path: lightning_pcaug.DeLA
    transforms:
      - class_path: lightning_pcaug.ScaleAndShift
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.002
        weight_decay: 0.05
    lr_warmup: 0.1
    label_smoothing: 0.2
    decay_norms_and_biases: false
with:
  segmentation:
    model:
      init_args:
        classifier:
          class_path: lightning_pcaug.DeLASegmenter
  scenes:
    model:
      init_args:
        classifier:
          init_args:
            widths: [64, 128, 256, 512]
            depths: [4, 4, 8, 4]
            stride: 4
            k: 24
            position_widths: [16, 32]
            head_width: 256
            drop_path: 0.1
        optimizer:
          init_args:
            lr: 0.006
