# Inputs so large that plain DDP, at 8 images a card, overflows five 46 GB Lovelace cards.
# ZeRO does not help, since activations are the cause. Micro-batches do.
task: image_classification
model:
  size: base
  image_size: 3072
data:
  train: synthetic          # or a folder with one subfolder per class
  eval: 40                  # images held out
train:
  batch_size: 40
  lr: 1e-4
  warmup_steps: 10
  epochs: 4
  weight_decay: 0.05
