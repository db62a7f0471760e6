# For both main.py and pcaug. It names no transforms or mixer, so that presets can.
seed_everything: 0
model:
  class_path: model.ShapeClassifier
  init_args:
    classifier:
      class_path: network.MaxPoolNetwork
data:
  class_path: data.Ellipsoids
trainer:
  max_epochs: 5
  log_every_n_steps: 1
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/accuracy, mode: max, save_last: true}
