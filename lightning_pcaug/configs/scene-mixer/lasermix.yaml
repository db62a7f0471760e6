# LaserMix, for `scenes` on sweeps, with the inclinations of KITTI's sensor.
data:
  init_args:
    mixer:
      class_path: lightning_pcaug.LaserMix
      init_args:
        p: 0.5
