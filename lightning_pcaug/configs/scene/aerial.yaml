# Aerial tiles in metres, with z up. Survey coordinates must be float64. Density is unchanged.
model:
  init_args:
    transforms:
      - class_path: lightning_pcaug.Compose
        init_args:
          up_axis: z
          transforms:
            - class_path: lightning_pcaug.Centre
            - class_path: lightning_pcaug.RandomAxisRotation
            - class_path: lightning_pcaug.Scale
              init_args: {low: 0.95, high: 1.05}
            - class_path: lightning_pcaug.RandomFlip
            - class_path: lightning_pcaug.Jitter
              init_args: {sigma: 0.01, clip: 0.05}
