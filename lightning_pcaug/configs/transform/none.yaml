# No transforms, not even the classifier preset's.
model:
  init_args:
    transforms: []
