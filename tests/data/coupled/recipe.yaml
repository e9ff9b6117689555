task:
model: {}
data: {}
train:
  batch_size: 6
  lr: 0.01
  min_lr: 0
  schedule: constant
  warmup_steps: 0
  epochs: 1
  max_steps: 3
  optimizer: tests.engines.test_optimizers:Coupled
  optimizer_args: {}
  weight_decay: 0.1
  clip: 1.0
  seed: 0
  shuffle: false
  eval_every:
  patience:
  export: last
  save_every: 3
  keep: 2
hardware:
  card: cpu
  count: auto
  machines: auto
  device_gib: auto
  host_gib: auto
  disk_gib: auto
  timeout_s: 600
plan:
  engine: auto
  zero_stage: auto
  offload: auto
  pin_memory: auto
  precision: auto
  checkpointing: auto
  micro_batch: auto
  half_weights: auto
  paged_share: auto
  offload_activations: auto
  compile: auto
  force: false
deepspeed: {}
wandb:
  project: lean-trainer
  entity:
  name:
  mode: disabled
output: coupled
overwrite: false
