# Trains only the head of a speech model. Remove train_only to train the encoder too, at a rate near 1e-5.
task: ctc
options:
  vocabulary: extend  # or keep, or rebuild
model:
  name: facebook/wav2vec2-base-960h
  train_only: [lm_head]
data:
  train: samples/ctc/train.csv
  eval: samples/ctc/eval.csv
  test: samples/ctc/test.csv
  input: audio
  target: text
batch:
  size: 8
optim:
  lr: 1e-3
run:
  epochs: 3
eval:
  best: wer
