# Numeric targets. They may depend on size, so clouds are neither normalised nor rescaled.
fallbacks: [pointnet]
data:
  class_path: lightning_pcaug.FolderDataModule
  init_args:
    normalise: false
    target_type: numeric
model:
  init_args:
    task:
      class_path: lightning_pcaug.Regression
    transforms: []
