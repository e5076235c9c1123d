# @package _global_
# NOT RUN: no GPU has run this preset. Its sizes are estimates for eight 80 GB cards, with a rank on each.
defaults:
  - /preset/shared/one-gpu@_global_
  - _self_
target:
  model: meta-llama/Llama-3.3-70B-Instruct
  shard: true
draft:
  model: meta-llama/Llama-3.2-1B-Instruct
plan:
  gpus: 8
generate:
  max_new_tokens: 1024
  batch_size: 16
train:
  strategy: zero2
  batch_size: 2
  accumulation_steps: 16
  gradient_checkpointing: true
  packing: true
medusa:
  learning_rate: 3.0e-4
eagle:
  learning_rate: 1.0e-4
dspark:
  learning_rate: 1.5e-4
eval:
  timed: false
  max_loaded: 4
