#!/usr/bin/env bash
# Runs every GPU test and benchmark, on random weights. No GPU has run it yet.
# It installs and downloads nothing. It needs about 45 GB of GPU memory, and a Python with torch, transformers, peft,
# accelerate, Triton and pytest. Set PYTHON to choose that Python.
set -uo pipefail

cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This needs a CUDA GPU.")' || exit

status=0

# Usage: run_python SECONDS ARGUMENT...
# A failure sets the script's exit status, but does not stop the later commands.
run_python() {
    local limit_seconds=$1
    shift
    if ! timeout -s INT -k 5 "$limit_seconds" "$python" "$@"; then
        echo "Failed, or took over $limit_seconds s: $*" >&2
        status=1
    fi
}

# Only the files with GPU tests are collected, since the others may import packages that this Python lacks.
gpu_test_files=$(grep -rl --include='test_*.py' 'mark.gpu' tests)

# The time limits add up to under ten minutes.
run_python 270 -m pytest -v -m gpu $gpu_test_files
run_python 60 scripts/benchmarks/fused_kernels.py
run_python 250 scripts/benchmarks/random_weights.py
exit $status
