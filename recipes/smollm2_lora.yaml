# LoRA on chat rows. Only the assistant's turns are learned, and the export is a peft adapter.
task: causal_lm
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
data:
  train: chat.jsonl         # a small, model-written sample
  eval: 4                   # rows held out
  max_length: 512
train:
  batch_size: 4
  lr: 5e-4                  # adapters take a higher rate than whole weights
  warmup_steps: 2
  epochs: 2
  eval_every: 5
