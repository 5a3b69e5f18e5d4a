# Summarises support messages. For translation, change the prefix and the columns, and watch bleu.
task: seq2seq
model:
  name: google-t5/t5-small
data:
  train: samples/seq2seq/train.csv
  eval: samples/seq2seq/eval.csv
  test: samples/seq2seq/test.csv
  input: text
  target: summary
  prefix: "summarize: "
  max_target_length: 64
batch:
  size: 16
optim:
  lr: 5e-4
run:
  epochs: 2
eval:
  best: rougeL
