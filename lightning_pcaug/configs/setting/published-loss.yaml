# PointAugment's published constants. Stacks on pointaugment or edgeconv-augment.
model:
  init_args:
    hardness_weight: 1.0
    rho_scale: 1.2
    feature_weight: 10.0
    label_smoothing: 0.2
    replay_share: 0.5
    generator:
      init_args:
        matrix_bound: null
        displacement_bound: null
        keep_radius: false
        drop: 0.5
        noise: 0.02
