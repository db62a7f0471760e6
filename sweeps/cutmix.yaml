# PointCutMix's sweep over the mixing probability and beta:
#   wandb sweep sweeps/cutmix.yaml, then wandb agent SWEEP_ID
# Add --data.root=DIR to the command if ModelNet40 is already on disk.
program: pcaug
method: grid
metric:
  name: val/accuracy
  goal: maximize
parameters:
  model.mixer.p:
    values: [0.25, 0.5, 0.75, 1.0]
  model.mixer.beta:
    values: [0.5, 1.0, 2.0, 4.0]
command:
  - ${program}
  - fit
  - --config=dgcnn
  - --config=cutmix-k
  - --config=wandb
  - ${args}
