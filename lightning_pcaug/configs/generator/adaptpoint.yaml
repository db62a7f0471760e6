# AdaptPoint: a learnt PointWOLF and mask, with a discriminator.
model:
  class_path: lightning_pcaug.AdaptPointModule
  init_args:
    generator:
      class_path: lightning_pcaug.AdaptPointGenerator
    discriminator:
      class_path: lightning_pcaug.Discriminator
    generator_optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.0001
        betas: [0.5, 0.999]
with:
  dgcnn-small:
    model:
      init_args:
        generator:
          init_args:
            width: 8
            k: 12
        discriminator:
          init_args:
            widths: [16, 32, 128]
            head_widths: [64, 32, 15]
  paper:
    trainer:
      max_epochs: 300
