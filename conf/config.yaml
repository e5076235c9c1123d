# The defaults. docs/configuration.md explains every key.
defaults:
  - schema  # the dataclasses of specalign/config/schema.py
  - data: default
  - generate: default
  - train: default
  - eval: default
  - methods  # method/NAME.yaml as the section NAME, for each folder in specalign/drafters/methods/
  - _self_
  - preset: null
  - override hydra/help: specalign
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

stage: all
run_dir: runs/default
seed: 0
name: null
name_by: []
budget: null
methods: null
overwrite: false
serve: specalign
tracker: wandb
track_exports: false
max_requeues: 20

target:
  model: null
  revision: null
  engine: transformers
  device: auto
  dtype: auto
  linear_kernel: auto
  layer_kernel: auto
  shard: null
  trust_remote_code: false

vllm:
  command: vllm
  args: []
  url: null
  layer_ids: null
  concurrency: 256
  startup_minutes: 30
  timeout_seconds: 600
  scratch: null

draft:
  model: null
  revision: null
  layers: null
  num_layers: null
  quantise: false
  compress: null

imported:
  model: null
  revision: null

export:
  step: null
  push_to: null
  private: true

plan:
  gpus: null
  gpu: null
  measure: null
  gpu_memory_gb: 80

corpus:
  path: null
  feature_cache_gb: 4.0

hydra:
  # A run writes everything to run_dir, so Hydra needs no output folder.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/sweeps
    subdir: .
  job:
    chdir: false
