# A good ModelNet40 score in minutes. It trains on the whole training split, then tests once.
fallbacks: [dgcnn-small]
data:
  init_args:
    num_points: 256
    batch_size: 64
    val_fraction: 0.0
trainer:
  max_epochs: 45
  enable_model_summary: false
then_test: true
