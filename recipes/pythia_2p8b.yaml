# Full finetuning of pythia-2.8b on Databricks' Dolly (CC BY-SA 3.0).
# `./launch.sh plan pythia_2p8b` says how it fits this machine.
task: causal_lm
model:
  name: EleutherAI/pythia-2.8b
data:
  train: databricks/databricks-dolly-15k
  eval: 200                 # rows held out
  max_length: 1024
train:
  batch_size: 32
  lr: 5e-6
  epochs: 2
  warmup_steps: 50
  eval_every: 50
  save_every: 200
