# Submitit's launcher, with one task for each GPU.
defaults:
  - submitit_slurm

name: specalign
submitit_folder: ${run_dir}/slurm/%j
timeout_min: 240
tasks_per_node: 1
cpus_per_task: 8
gpus_per_node: ${hydra.launcher.tasks_per_node}
stderr_to_stdout: true
signal_delay_s: 300
additional_parameters:
  requeue: true
setup:
  # A rank that fails must not leave the others holding their GPUs.
  - export SLURM_KILL_BAD_EXIT=1
