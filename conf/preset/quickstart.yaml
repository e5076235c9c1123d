# @package _global_
# Every stage on two CPU cores, with no account or key.
target:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
draft:
  model: HuggingFaceTB/SmolLM2-135M
generate:
  max_new_tokens: 80
train:
  num_checkpoints: 1
medusa:
  num_heads: 3
  vocab_size: 8192
eagle:
  epochs: 3
  vocab_size: 8192
  unroll_steps: 3
eval:
  max_rows: 24
  max_new_tokens: 48
  selection_rows: 4
