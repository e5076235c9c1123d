#!/usr/bin/env bash
# Submits each stage as a job that waits for the one before; the drafters train side by side.
#
#   scripts/submit_stages.sh --partition=gpu --gpus-per-node=1 run_dir=runs/a target.model=ORG/BIG data.path=prompts.jsonl
#
# Arguments of the form --option=value go to sbatch, and the others to specalign. METHODS names the drafters.
set -euo pipefail

options=() settings=()
for argument in "$@"; do
    if [[ $argument == --* ]]; then options+=("$argument"); else settings+=("$argument"); fi
done

submit() { # a stage, and the jobs that must succeed first
    local job
    job=$(sbatch --parsable --job-name="specalign-$1" ${2:+--dependency="afterok:$2" --kill-on-invalid-dep=yes} \
        "${options[@]}" "$(dirname "$0")/job.sbatch" "${settings[@]}" "stage=$1") || return
    echo "$1: job ${job%;*}" >&2
    echo "${job%;*}"
}

generate=$(submit generate "")
trained=$generate
for method in ${METHODS:-eagle dspark medusa}; do
    trained+=:$(submit "$method" "$generate")
done
evaluate=$(submit evaluate "$trained")
submit export "$evaluate"
