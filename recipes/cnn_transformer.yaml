# The built-in CNN+Transformer (93M parameters) from scratch on Food-101, sized for two RTX 4090 D.
task: image_classification
model:
  size: base                # docs/reference/images.md has the keys that change its shape
  image_size: 224           # or [height, width]
data:
  train: ethz/food101
  eval: ethz/food101:validation
  classes: 101              # so that `plan` need not download it
  flip: true
train:
  batch_size: 256
  lr: 5e-4
  schedule: cosine
  warmup_steps: 1000
  epochs: 50
  weight_decay: 0.05
  eval_every: 1000
  save_every: 1000
