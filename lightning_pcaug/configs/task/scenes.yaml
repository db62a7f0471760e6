# Segmentation of whole scans, in metres. It follows the classifier preset, and precedes the
# transform presets: `none` removes this geometric augmentation.
fallbacks: [dela-small]
model:
  init_args:
    task:
      class_path: lightning_pcaug.Segmentation
      init_args:
        primary: part_miou
    transforms:
      - class_path: lightning_pcaug.RotateUp
      - class_path: lightning_pcaug.RandomFlip
      - class_path: lightning_pcaug.Scale
        init_args: {low: 0.9, high: 1.1}
    label_smoothing: 0.0
data:
  class_path: lightning_pcaug.SceneDataModule
trainer:
  max_epochs: 24
  enable_model_summary: false
