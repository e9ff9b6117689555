# A first run, for any machine: about a minute on two CPU cores.
task: causal_lm
model:
  name: EleutherAI/pythia-70m
data:
  train: quickstart.jsonl   # a small, model-written sample
  eval: 16                  # rows held out
  max_length: 256
train:
  batch_size: 8
  lr: 1e-5                  # small pythias need a low rate
  warmup_steps: 2
  epochs: 2
  eval_every: 5
