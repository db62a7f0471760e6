# A short run on built-in shapes.
fallbacks: [pointnet, cutmix-k]
data:
  class_path: lightning_pcaug.SyntheticShapesDataModule
  init_args:
    num_points: 512
trainer:
  max_epochs: 20
  enable_model_summary: false
then_test: true
with:
  segmentation:
    data:
      init_args:
        parts: true
  scenes:
    fallbacks: [dela-small]
    data:
      class_path: lightning_pcaug.SyntheticSceneDataModule
      init_args:
        grid_size: 0.5
        num_points: 1024
        steps_per_epoch: 50
    trainer:
      max_epochs: 3
