# Any nn.Module on any map-style dataset. The Python file is the whole task.
task: samples/own_task/my_task.py:MyTask
options:
  width: 64
data:
  train: samples/own_task/train.csv
  eval: samples/own_task/eval.csv
  test: samples/own_task/test.csv
batch:
  size: 48
optim:
  lr: 0.03
run:
  epochs: 10
log:
  every: 50
