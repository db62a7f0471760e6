# An EdgeConv generator that learns each shape's symmetries, on top of a smooth random warp.
model:
  class_path: lightning_pcaug.AdversarialModule
  init_args:
    generator:
      class_path: lightning_pcaug.SymmetryGenerator
    generator_optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.001
    replay_share: 0.0
with:
  published-loss:
    model:
      init_args:
        generator:
          class_path: lightning_pcaug.EdgeConvGenerator
        generator_optimizer:
          init_args:
            weight_decay: 0.0001
  published-loss+dgcnn-small:
    model:
      init_args:
        generator:
          init_args:
            k: 10
            widths: [16, 32, 128]
            displacement_widths: [32, 16]
  paper:
    data:
      init_args:
        batch_size: 24
    trainer:
      max_epochs: 200
