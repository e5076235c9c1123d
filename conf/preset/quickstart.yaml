# @package _global_
# Every stage on two CPU cores, with no account or key.
# DSpark gains no speed from so little data.
methods: [distill, eagle, medusa]
target:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
draft:
  model: HuggingFaceTB/SmolLM2-135M
generate:
  max_new_tokens: 64
train:
  num_checkpoints: 1
distill:
  epochs: 0.5
medusa:
  epochs: 2
  num_heads: 3
  vocab_size: 8192
eagle:
  epochs: 3
  vocab_size: 8192
  unroll_steps: 2
dspark:
  epochs: 2
  block_size: 3
eval:
  max_rows: 16
  max_new_tokens: 32
  selection_rows: 6
  # A tree of seven costs two cores more than a briefly trained drafter gains by it.
  shapes: [auto]
