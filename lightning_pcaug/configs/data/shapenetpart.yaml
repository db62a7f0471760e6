# Part segmentation on ShapeNetPart.
fallbacks: [pointnet]
model:
  init_args:
    task:
      class_path: lightning_pcaug.Segmentation
data:
  class_path: lightning_pcaug.ShapeNetPartDataModule
  init_args:
    num_points: 2048
trainer:
  max_epochs: 200
