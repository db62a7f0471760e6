# The EdgeConv generator of P M + D, trained toward a higher loss of the classifier.
model:
  class_path: lightning_pcaug.AdversarialModule
  init_args:
    generator:
      class_path: lightning_pcaug.EdgeConvGenerator
    generator_optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.001
        weight_decay: 0.0001
with:
  dgcnn-small:
    model:
      init_args:
        replay_share: 0.0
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
