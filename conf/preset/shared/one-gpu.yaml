# @package _global_
# NOT RUN: what the presets for an 8B target on one 80 GB card have in common.
data:
  path: HuggingFaceH4/ultrachat_200k
  split: train_gen
  max_rows: 20000
train:
  batch_size: 2
  accumulation_steps: 8
  # A row has every earlier turn of its chat before the answer.
  max_length: 8192
  # Muon's usual settings, since the defaults were chosen for steps of 400 answer tokens.
  muon_momentum: 0.95
  muon_block_size: null
  loss_chunk_size: 1024
  loss_vocab_size: null
  num_checkpoints: 4
distill:
  learning_rate: 2.0e-4
medusa:
  learning_rate: 5.0e-4
  epochs: 2
  num_heads: 5
  own_projections: true
eagle:
  learning_rate: 2.0e-4
  vocab_size: 32000
  unroll_steps: 5
dspark:
  learning_rate: 3.0e-4
  block_size: 7
  num_layers: 2
  markov_rank: 256
eval:
  max_rows: 80
  max_new_tokens: 256
  chain_length: 4
  shapes: ["chain:2", "tree:32x5", auto]
  selection_rows: 16
