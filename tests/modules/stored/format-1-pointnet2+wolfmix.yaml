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
  max_epochs: 1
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
  enable_model_summary: false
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
      class_path: lightning_pcaug.PointNet2
      init_args:
        dropout: 0.5
        multi_scale: false
        centres:
        - 512
        - 128
    mixer:
      class_path: lightning_pcaug.RSMix
      init_args:
        beta: 1.0
        p: 0.5
        max_share: 0.5
        knn: false
    transforms:
    - class_path: lightning_pcaug.PointWOLF
      init_args:
        anchors: 4
        sigma: 0.5
        degrees: 10.0
        scale: 3.0
        shift: 0.25
        normals: null
    - class_path: lightning_pcaug.Scale
      init_args:
        low: 0.8
        high: 1.25
    - class_path: lightning_pcaug.Shift
      init_args:
        limit: 0.1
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
    votes: 1
data:
  class_path: lightning_pcaug.SyntheticShapesDataModule
  init_args:
    train_per_class: 3
    test_per_class: 2
    batch_size: 8
    num_points: 32
    val_fraction: 0.3
    num_workers: 0
    seed: 0
    normals: true
ckpt_path: null
name: pointnet2+wolfmix
wandb:
  enabled: false
  project: lightning_pcaug
  entity: null
then_test: false
