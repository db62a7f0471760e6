# Rooms in metres, with z up and colours from 0 to 255: the steps of Pointcept's ScanNet pipeline.
model:
  init_args:
    transforms:
      - class_path: lightning_pcaug.Compose
        init_args:
          up_axis: z
          transforms:
            - class_path: lightning_pcaug.Centre
            - class_path: lightning_pcaug.RandomDropout
              init_args: {fraction: 0.2, p: 0.2}
            - class_path: lightning_pcaug.RandomAxisRotation
              init_args: {p: 0.5}
            # Tilts of up to pi / 64.
            - class_path: lightning_pcaug.RandomAxisRotation
              init_args: {axis: x, max_angle: 0.0490874, centre: box, p: 0.5}
            - class_path: lightning_pcaug.RandomAxisRotation
              init_args: {axis: "y", max_angle: 0.0490874, centre: box, p: 0.5}
            - class_path: lightning_pcaug.Scale
              init_args: {low: 0.9, high: 1.1}
            - class_path: lightning_pcaug.RandomFlip
            - class_path: lightning_pcaug.Jitter
              init_args: {sigma: 0.005, clip: 0.02}
            - class_path: lightning_pcaug.ElasticDistortion
            - class_path: lightning_pcaug.ChromaticAutoContrast
              init_args: {max_value: 255.0}
            - class_path: lightning_pcaug.ChromaticTranslation
              init_args: {max_value: 255.0}
            - class_path: lightning_pcaug.ChromaticJitter
              init_args: {sigma: 0.05, max_value: 255.0}
            - class_path: lightning_pcaug.GridSample
              init_args: {grid_size: 0.02, return_grid_coord: true}
            - class_path: lightning_pcaug.SphereCrop
              init_args: {max_points: 102400}
            - class_path: lightning_pcaug.Centre
              init_args: {height: keep}
            - class_path: lightning_pcaug.NormaliseColour
