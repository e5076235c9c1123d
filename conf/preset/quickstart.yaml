# @package _global_
# Runs every stage on two CPU cores, with no account or API key.
# DSpark is left out, to save time, since it learns little from so few tokens.
methods: [distill, eagle, medusa]
target:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
draft:
  model: HuggingFaceTB/SmolLM2-135M
generate:
  max_new_tokens: 128
train:
  num_checkpoints: 1
distill:
  epochs: 0.2
medusa:
  epochs: 1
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
  # On two cores, verifying the default tree of 7 tokens takes more time than it saves with a briefly trained drafter.
  shapes: [auto+lookup]
