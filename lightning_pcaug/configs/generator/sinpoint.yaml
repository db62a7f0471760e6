# SinPoint: trains on each cloud and on a randomly waved copy.
model:
  class_path: lightning_pcaug.AdversarialModule
  init_args:
    generator:
      class_path: lightning_pcaug.SinPoint
    feature_weight: 0.0
    replay_share: 0.0
    gradient_clip_val: 1.0
with:
  paper:
    trainer:
      max_epochs: 300
