# Tells spoken commands apart. The convolutions stay frozen, as is usual for wav2vec2.
task: audio_classification
model:
  name: facebook/wav2vec2-base-960h
  train_only: [feature_projection, .encoder., masked_spec_embed, projector, classifier]
data:
  train: samples/ctc/commands-train.csv
  eval: samples/ctc/commands-eval.csv
  test: samples/ctc/commands-test.csv
  input: audio
  target: label
batch:
  size: 8
optim:
  lr: 5e-5
  lr_factors: {projector: 20, classifier: 20}  # the new head learns faster
  warmup: 0.1
run:
  epochs: 3
eval:
  best: accuracy
