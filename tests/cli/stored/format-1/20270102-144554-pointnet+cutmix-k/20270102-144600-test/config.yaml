seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 250
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_pcaug.CutMixModule
  init_args:
    classifier:
      class_path: lightning_pcaug.PointNet
      init_args:
        dropout: 0.3
        orthogonality: 0.001
    mixer:
      class_path: lightning_pcaug.PointCutMix
      init_args:
        mode: knn
        beta: 1.0
        p: 0.5
        tolerance: 0.01
    transforms:
    - class_path: lightning_pcaug.ScaleAndShift
      init_args:
        low: 0.6666666666666666
        high: 1.5
        shift: 0.2
        normals: null
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.001
        betas:
        - 0.9
        - 0.999
        eps: 1.0e-08
        weight_decay: 0.0001
        amsgrad: false
        foreach: null
        maximize: false
        capturable: false
        differentiable: false
        fused: null
        decoupled_weight_decay: false
    scheduler: cosine
    label_smoothing: 0.0
    votes: 3
data:
  class_path: lightning_pcaug.SyntheticShapesDataModule
  init_args:
    train_per_class: 5
    test_per_class: 3
    batch_size: 8
    num_points: 24
    val_fraction: 0.3
    num_workers: 0
    seed: 0
    normals: false
ckpt_path: runs/20270102-144554-pointnet+cutmix-k/checkpoints/best.ckpt
name: pointnet+cutmix-k
wandb:
  enabled: false
  project: lightning_pcaug
  entity: null
then_test: false
