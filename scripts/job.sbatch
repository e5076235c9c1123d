#!/usr/bin/env bash
# One command on a SLURM cluster, with one task for each GPU. Options before the script's name replace those below.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 scripts/job.sbatch run_dir=runs/a train.strategy=zero2 ...
#
# It runs $PYTHON, by default the python of the environment that submitted it.

#SBATCH --job-name=specalign
#SBATCH --time=4:00:00
#SBATCH --cpus-per-task=8
#SBATCH --output=specalign-%j.log
#SBATCH --open-mode=append
# Five minutes before the limit, the tasks save and put the job back into the queue.
#SBATCH --signal=USR1@300
#SBATCH --requeue

set -euo pipefail
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# SLURM may send SIGTERM to this shell too, which must not end the job while the tasks are saving.
trap : TERM
srun --kill-on-bad-exit "${PYTHON:-python}" -m specalign "$@"
