# @package _global_
# NOT RUN: no GPU has run this preset. Its sizes are estimates for one 80 GB card.
defaults:
  - /preset/shared/one-gpu@_global_
  - _self_
target:
  model: meta-llama/Llama-3.1-8B-Instruct
draft:
  model: meta-llama/Llama-3.2-1B-Instruct
generate:
  max_new_tokens: 1024
