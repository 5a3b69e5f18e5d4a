# DPO with LoRA: a chat model learns to prefer the polite answer.
task: preference
options:
  chat: true  # the cells are plain text, and go through the model's chat template
  beta: 0.1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 16
data:
  train: samples/preference/train.jsonl
  eval: samples/preference/eval.jsonl
  test: samples/preference/test.jsonl
  input: prompt  # the answers are in the columns chosen and rejected
batch:
  size: 8
optim:
  lr: 1e-4  # without LoRA, about 1e-6
  warmup: 0.1
run:
  epochs: 1
