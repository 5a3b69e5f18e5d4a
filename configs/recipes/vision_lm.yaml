# A vision-language model with LoRA learns to answer about pictures. The column image names each row's.
task: vision_lm
options:
  processor:
    do_image_splitting: false  # 64 tokens for an image, instead of over 1,000
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora:
    rank: 16
data:
  train: samples/shapes/train.jsonl
  eval: samples/shapes/eval.jsonl
  test: samples/shapes/test.jsonl
  input: messages
  target: null
batch:
  size: 4
optim:
  lr: 3e-4
  warmup: 0.1
run:
  epochs: 1
