# Adapts an encoder to your own text, before you fine-tune it on labels. Rows need only a text.
task: masked_lm
model:
  name: distilbert/distilbert-base-uncased
data:
  train: samples/classification/train.csv
  eval: samples/classification/eval.csv
  test: samples/classification/masked.csv
  input: text
  target: null
batch:
  size: 16
optim:
  lr: 5e-5
  warmup: 0.1
run:
  epochs: 2
eval:
  best: perplexity
