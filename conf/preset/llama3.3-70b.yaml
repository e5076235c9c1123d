# @package _global_
# NOT RUN: no GPU has run this preset. Its sizes are estimates for eight 80 GB cards and four ranks.
# vLLM answers on all eight cards, and then gives hidden states from the four that no rank trains on.
defaults:
  - /preset/shared/one-gpu@_global_
  - _self_
serve: vllm
target:
  model: meta-llama/Llama-3.3-70B-Instruct
  engine: vllm
draft:
  model: meta-llama/Llama-3.2-1B-Instruct
plan:
  gpus: 4
corpus:
  # At 64 KB a token, a few gigabytes would hold almost nothing.
  feature_cache_gb: 0
generate:
  max_new_tokens: 1024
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
