stage: all
run_dir: runs/default
seed: 0
name: null
methods: null
overwrite: false
serve: specalign
tracker: wandb
track_exports: false
max_requeues: 20
target:
  model: null
  revision: null
  device: auto
  dtype: auto
  linear_kernel: auto
  layer_kernel: auto
  shard: null
  trust_remote_code: false
draft:
  model: null
  revision: null
  layers: null
  num_layers: null
  quantise: false
imported:
  model: null
  revision: null
plan:
  gpus: null
  gpu_memory_gb: 80.0
corpus:
  path: null
  feature_cache_gb: 4.0
data:
  path: null
  subset: null
  split: train
  column: null
  encoding: null
  text_rows: lines
  thinking: null
  max_skipped: 0.2
  mix: []
  max_rows: null
  answers: regenerate
  turns: null
  held_out_fraction: 0.08
  max_held_out: 256
generate:
  max_new_tokens: 256
  temperature: 0.0
  top_k: null
  top_p: null
  batch_size: 32
  server:
    url: null
    model: null
    concurrency: 32
    retries: 6
    backoff_seconds: 1.0
    timeout_seconds: 600.0
    max_failed_rows: 0
    allow_text: false
train:
  strategy: single
  max_steps: null
  epochs: null
  learning_rate: null
  batch_size: 4
  accumulation_steps: 1
  max_length: 2048
  warmup_fraction: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  precision: auto
  loss_chunk_size: 256
  loss_vocab_size: 2048
  save_every: null
  num_checkpoints: 2
  save_minutes: 15.0
  keep_checkpoints: null
  max_skipped_steps: 5
  offload_optimizer: false
  gradient_checkpointing: false
  packing: false
  warm_start: null
eval:
  path: null
  subset: null
  split: train
  column: null
  encoding: null
  text_rows: lines
  thinking: null
  max_skipped: 0.2
  max_new_tokens: 128
  temperature: 0.0
  top_k: null
  top_p: null
  max_rows: 32
  chain_length: 3
  shapes:
  - tree:7x3
  - auto
  batch_sizes: []
  context_lengths: []
  selection_rows: 8
  max_loaded: 10
  timed: true
  replay: false
  audit_prompts: 8
  audit_tokens: 512
  server:
    url: null
    plain_url: null
    model: null
    draft_shape: null
    timeout_seconds: 600.0
export:
  step: null
  push_to: null
  private: true
distill:
  learning_rate: 0.001
  epochs: 1.0
  loss: kl
  rank: 16
  alpha: 32.0
  modules:
  - all-linear
  on_policy_fraction: 0.0
dspark:
  learning_rate: 0.001
  epochs: 3.0
  loss: kl
  layers: null
  vocab_size: null
  mlp_width: null
  grouped_attention: false
  init: fitted
  decay: 0.8
  rope: target
  variant: dspark
  block_size: 4
  num_layers: 1
  markov_rank: 128
  confidence_weight: 1.0
eagle:
  learning_rate: 0.001
  epochs: 3.0
  loss: kl
  layers: null
  vocab_size: 16384
  mlp_width: null
  grouped_attention: false
  init: fitted
  decay: 0.8
  rope: target
  variant: eagle3
  unroll_steps: 3
  train_head: false
  fc_norm: false
  norm_output: false
  regression_weight: 10.0
  feature_noise: 0.1
medusa:
  learning_rate: 0.003
  epochs: 3.0
  loss: kl
  num_heads: 4
  num_layers: 1
  own_projections: false
  vocab_size: 16384
  decay: 0.8
