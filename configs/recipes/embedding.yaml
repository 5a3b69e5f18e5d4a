# Finds the help article for a question. All other articles of the global batch are its negatives.
task: embedding
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: samples/embedding/train.csv
  eval: samples/embedding/eval.csv
  test: samples/embedding/test.csv
  input: [question, article]  # any further columns are hard negatives
batch:
  size: 64  # more rows give more negatives, and take no more memory
optim:
  lr: 5e-5
  warmup: 0.1
run:
  epochs: 3
eval:
  best: mrr
