# Mix3D, for `scenes`: half of the crops are two crops in the same place.
data:
  init_args:
    mixer:
      class_path: lightning_pcaug.Mix3D
      init_args:
        p: 0.5
