# PolarMix, for `scenes` on sweeps. It pastes the classes with under 1% of the training points.
data:
  init_args:
    mixer:
      class_path: lightning_pcaug.PolarMix
      init_args:
        classes: [1]
        label_field: is_rare
