# Finds the product that a message is about. CoNLL files have the same two columns.
task: token_classification
model:
  name: distilbert/distilbert-base-uncased
data:
  train: samples/token_classification/train.jsonl
  eval: samples/token_classification/eval.jsonl
  test: samples/token_classification/test.jsonl
  input: tokens
  target: tags
batch:
  size: 16
optim:
  lr: 1e-4
  warmup: 0.1
run:
  epochs: 2
eval:
  best: f1
