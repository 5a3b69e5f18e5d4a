task: samestep.Loop
options: {}
seed: 0
device: auto
precision: auto
model:
  name: null
  revision: null
  config: {}
  remote_code: false
  train_only: []
  batch_norm: auto
  frozen_dtype: auto
  export_dtype: fp32
  lora:
    rank: null
    alpha: null
    dropout: 0.0
    targets: []
    merge: true
data:
  train: null
  eval: null
  test: null
  weights: []
  stream: false
  holdout: null
  input: text
  target: label
  prefix: ''
  template: null
  media_folder: null
  max_length: 512
  max_target_length: 128
  max_rows:
    train: null
    eval: null
    test: null
  skip_bad: false
  encoding: null
  separator: null
  quotes: auto
  columns: []
  shuffle: true
  workers: auto
batch:
  size: 3
  tokens: null
  eval_size: null
  micro: auto
  group: 1
  uneven: false
optim:
  name: adamw
  lr: 5.0e-05
  lr_factors: {}
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.0
  weight_decay: 0.0
  clip: 1.0
  schedule: linear
  warmup: 0.0
  decay: 0.1
  min_lr: 0.0
  ema: null
run:
  dir: run
  epochs: 3
  steps: 2
  compile: false
  restarts: 3
  hang_timeout: 600.0
log:
  every: 10
  profile: false
eval:
  every: null
  at_start: false
  best: null
  patience: null
  beams: 1
checkpoint:
  every: null
  keep: 2
memory:
  limit: auto
  shard: auto
  within_node: auto
  offload: auto
  recompute: auto
wandb:
  mode: disabled
  project: samestep
  name: null
  entity: null
  tags: []
slurm:
  partition: null
  account: null
  time: null
  nodes: 1
  gpus: 1
  gpu_type: null
  cpus: null
  memory: null
  warn_seconds: 180
  setup: []
  options: {}
