# The most robust composition found: PointCutMix-R, then each mix beside a waved and sheared copy.
model:
  class_path: lightning_pcaug.AdversarialModule
  init_args:
    mixer:
      class_path: lightning_pcaug.PointCutMix
      init_args:
        mode: random
    generator:
      class_path: lightning_pcaug.Compose
      init_args:
        transforms:
          - class_path: lightning_pcaug.SinPoint
          # A displacement would be the benchmark's jitter.
          - class_path: lightning_pcaug.RandomDeformation
            init_args: {matrix: 0.2, displacement: 0.0, drop: 0.25}
    replay_share: 0.0
