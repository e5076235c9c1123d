defaults:
  - schema
  - data: default
  - generate: default
  - train: default
  - eval: default
  - methods
  - _self_
  - preset: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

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

export:
  step: null
  push_to: null
  private: true

plan:
  gpus: null
  gpu_memory_gb: 80

corpus:
  path: null
  feature_cache_gb: 4.0

hydra:
  # Everything of a run goes to run_dir, so Hydra gets no folder of its own.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/sweeps
    subdir: .
  job:
    chdir: false
  help:
    template: |
      specalign trains, measures and exports drafters for speculative decoding.

        python -m specalign
            the quickstart: every stage, on small models and the bundled prompts
        python -m specalign run_dir=runs/a target.model=ORG/BIG draft.model=ORG/SMALL data.path=prompts.csv serve=vllm
            every stage, on your models and prompts, for your engine; then open runs/a/report.html
        torchrun --nproc-per-node 8 -m specalign preset=llama3.3-70b run_dir=runs/b
            every stage, on eight GPUs (docs/clusters.md has SLURM)

      Stages: each builds what it lacks. Add an example's settings to `python -m specalign run_dir=runs/a`.
        stage=plan       estimates tokens, memory and disk    stage=plan plan.gpus=8
        stage=download   fetches what an offline job needs    stage=download
        stage=generate   the target answers the prompts       stage=generate generate.max_new_tokens=512
        stage=distill    trains a small model as the draft    stage=distill draft.model=ORG/SMALL
        stage=medusa     trains heads on the target           stage=medusa medusa.num_heads=3
        stage=eagle      trains one layer on its features     stage=eagle name=eagle-long eagle.epochs=10
        stage=dspark     trains a one-pass block drafter      stage=dspark dspark.block_size=7
        stage=import     reads a published drafter            stage=import imported.model=ORG/BIG-eagle3
        stage=evaluate   measures, audits and recommends      stage=evaluate eval.path=other.jsonl
        stage=export     writes drafters for serving          stage=export name=eagle
        stage=all        from generate to export              the default

      Presets: preset=quickstart, llama3.1-8b, qwen3-8b, llama3.3-70b

      Settings, as key=value (docs/configuration.md explains each):

      $CONFIG
