# Learns to answer prompts. For plain text, or for chat messages, set data.target to null.
task: causal_lm
model:
  name: distilbert/distilgpt2
data:
  train: samples/causal_lm/train.jsonl
  eval: samples/causal_lm/eval.jsonl
  test: samples/causal_lm/test.jsonl
  input: prompt
  target: answer
batch:
  size: 16
optim:
  lr: 1e-4
run:
  epochs: 2
