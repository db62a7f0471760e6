# Logs to Weights & Biases; offline if there is no key.
wandb:
  enabled: true
