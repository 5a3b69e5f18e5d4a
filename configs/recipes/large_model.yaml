# A 560M-parameter model on a small card. State the batch; samestep finds a way to fit it.
# See the plan for any card from any machine: samestep check large_model device=cuda memory.limit=11GiB
task: classification
model:
  name: FacebookAI/xlm-roberta-large
data:
  train: samples/classification/train.csv
  eval: samples/classification/eval.csv
  test: samples/classification/test.csv
  input: text
  target: label
  max_length: 512
batch:
  size: 32
optim:
  lr: 2e-5
  warmup: 0.1
eval:
  best: f1
