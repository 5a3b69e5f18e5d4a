# Tells shapes apart. Each split is a folder with a subfolder for each class. A table of paths and labels works too.
task: image_classification
options:
  augment: [crop, flip]
model:
  name: facebook/dinov2-small
data:
  train: samples/shapes/train
  eval: samples/shapes/eval
  test: samples/shapes/test
  input: image
  target: label
batch:
  size: 8
optim:
  lr: 1e-5
  lr_factors: {classifier: 100}  # the new head learns faster
  warmup: 0.1
run:
  epochs: 2
eval:
  best: accuracy
