# A chat model with LoRA. It learns the assistant's messages, in the model's own chat template.
# For an 8B model, change the name. On a card with less than 24 GiB, also set model.frozen_dtype to nf4.
task: causal_lm
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 16
    merge: false # export the adapter alone. With true, also set model.export_dtype to bf16
data:
  train: samples/chat/train.jsonl
  eval: samples/chat/eval.jsonl
  test: samples/chat/test.jsonl
  input: messages
  target: null
  max_length: 2048
batch:
  size: 16
optim:
  lr: 3e-4
  warmup: 0.1
run:
  epochs: 2
