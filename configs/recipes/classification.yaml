# Sends support messages to the right team. For your own data, change the paths and the two columns.
task: classification
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: samples/classification/train.csv
  eval: samples/classification/eval.csv
  test: samples/classification/test.csv
  input: text
  target: label
batch:
  size: 32
optim:
  lr: 1e-4
  warmup: 0.1
run:
  epochs: 3
eval:
  best: loss
