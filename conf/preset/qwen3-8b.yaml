# @package _global_
# NOT RUN: no GPU has run this preset. Its sizes are estimates for one 80 GB card.
defaults:
  - /preset/shared/one-gpu@_global_
  - _self_
target:
  model: Qwen/Qwen3-8B
draft:
  model: Qwen/Qwen3-0.6B
generate:
  max_new_tokens: 1536
