# LiDAR sweeps in metres, with z up: the steps of Pointcept's SemanticKITTI pipeline.
model:
  init_args:
    transforms:
      - class_path: lightning_pcaug.Compose
        init_args:
          up_axis: z
          transforms:
            - class_path: lightning_pcaug.RandomAxisRotation
              init_args: {p: 0.5}
            - class_path: lightning_pcaug.Scale
              init_args: {low: 0.9, high: 1.1}
            - class_path: lightning_pcaug.RandomFlip
            - class_path: lightning_pcaug.Jitter
              init_args: {sigma: 0.005, clip: 0.02}
            - class_path: lightning_pcaug.GridSample
              init_args: {grid_size: 0.05, return_grid_coord: true}
            # Removes the points that Pointcept's PointClip moves onto the faces of this box.
            - class_path: lightning_pcaug.BoxCrop
              init_args: {low: [-35.2, -35.2, -4.0], high: [35.2, 35.2, 2.0]}
            - class_path: lightning_pcaug.SphereCrop
              init_args: {fraction: 0.8}
            - class_path: lightning_pcaug.SphereCrop
              init_args: {max_points: 120000}
