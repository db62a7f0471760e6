# For main.py. The first logger decides the run's directory, and CSVLogger makes one for each run.
trainer:
  logger:
    - class_path: lightning.pytorch.loggers.CSVLogger
      init_args: {save_dir: .}
    - class_path: lightning.pytorch.loggers.WandbLogger
      init_args: {project: own-project, offline: true}
  callbacks+:
    - class_path: lightning_pcaug.WandbClouds
