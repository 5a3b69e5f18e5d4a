# Edits a picture, or answers about it. A cell that names an image file stands for that image.
task: image_lm
options:
  image_size: 16  # with patches of 4 pixels, an image is 16 tokens
  patch_size: 4
  codes: 512
model:
  name: distilbert/distilgpt2
data:
  train: samples/image_lm/train.csv
  eval: samples/image_lm/eval.csv
  test: samples/image_lm/test.csv
  input: [instruction, image]
  target: answer
  max_target_length: 16
batch:
  size: 8
optim:
  lr: 3e-4
run:
  epochs: 4
