# Fine-tunes Whisper. A clip may be up to 30 s long.
task: speech_seq2seq
options:
  language: en
model:
  name: openai/whisper-tiny
data:
  train: samples/ctc/train.csv
  eval: samples/ctc/eval.csv
  test: samples/ctc/test.csv
  input: audio
  target: text
batch:
  size: 8
optim:
  lr: 5e-5
  warmup: 0.1
run:
  epochs: 2
eval:
  best: wer
