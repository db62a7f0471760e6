# ScanObjectNN, from the directory that --data.root names.
fallbacks: [pointnext]
data:
  class_path: lightning_pcaug.ScanObjectNNDataModule
