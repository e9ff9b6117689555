# Your own model, data and loss: copy this file and digits.py.
task: digits.py:Digits
model:                      # handed to Digits as `model`
  channels: 32
train:
  batch_size: 64
  lr: 3e-3
  schedule: cosine
  warmup_steps: 20
  epochs: 15
  weight_decay: 0.01
  eval_every: 100
