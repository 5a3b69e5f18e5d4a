task: causal_lm
options: {}
seed: 0
device: cpu
precision: auto
model:
  name: model
  revision: null
  config: {}
  remote_code: false
  train_only: []
  batch_norm: auto
  frozen_dtype: nf4
  export_dtype: fp32
  lora:
    rank: 2
    alpha: null
    dropout: 0.0
    targets: []
    merge: true
data:
  train: rows.csv
  eval: null
  test: null
  holdout: null
  input: text
  target: label
  prefix: ''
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
  size: 4
  eval_size: null
  micro: auto
  group: 1
  uneven: false
optim:
  name: adamw
  lr: 0.01
  lr_factors: {}
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.0
  weight_decay: 0.1
  clip: 1.0
  schedule: linear
  warmup: 2.0
  decay: 0.1
  min_lr: 0.0
  ema: null
run:
  dir: run
  epochs: 2
  steps: null
  compile: false
  restarts: 3
  hang_timeout: 600.0
log:
  every: 2
  profile: false
eval:
  every: null
  at_start: false
  best: null
  patience: null
  beams: 1
checkpoint:
  every: 3
  keep: 1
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
