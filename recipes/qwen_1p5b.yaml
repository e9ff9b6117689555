# Full finetuning of a Qwen2 with 1.78B parameters, on Databricks' Dolly (CC BY-SA 3.0).
task: causal_lm
model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
data:
  train: databricks/databricks-dolly-15k
  eval: 200                 # rows held out
  max_length: 1024
train:
  batch_size: 32
  lr: 2e-5
  warmup_steps: 20
  eval_every: 100
