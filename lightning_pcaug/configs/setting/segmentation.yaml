# Part segmentation: the classifier presets give their segmentation networks.
fallbacks: [pointnet]
model:
  init_args:
    task:
      class_path: lightning_pcaug.Segmentation
