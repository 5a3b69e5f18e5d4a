# Learns whether sound and picture are in sync, from videos alone. Sizes count frames, in groups of 5.
task: audio_visual
data:
  train: samples/audio_visual/train.csv
  eval: samples/audio_visual/eval.csv
  test: samples/audio_visual/test.csv
  input: video
  target: null
batch:
  size: 80
optim:
  lr: 3e-3
run:
  epochs: 8
