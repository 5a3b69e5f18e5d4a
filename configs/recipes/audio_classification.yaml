# Tells spoken commands apart, with a new head on a frozen encoder. The head learns which layers to listen to.
task: audio_classification
model:
  name: facebook/wav2vec2-base-960h
  config: {use_weighted_layer_sum: true, layerdrop: 0, mask_time_prob: 0}
  new_weights: [layer_weights]
  train_only: [layer_weights, projector, classifier]
data:
  train: samples/ctc/commands-train.csv
  eval: samples/ctc/commands-eval.csv
  test: samples/ctc/commands-test.csv
  input: audio
  target: label
batch:
  size: 8
optim:
  lr: 1e-2
  warmup: 0.1
run:
  epochs: 8
eval:
  best: accuracy
