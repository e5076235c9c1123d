#!/usr/bin/env bash
# Every GPU test and benchmark, on random weights. It installs and downloads nothing, and needs about 45 GB on the card
# and a Python with torch, transformers, peft, accelerate, Triton and pytest. No GPU has run it yet.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This needs a CUDA GPU.")' || exit

# A failure does not stop the later parts. The limits add up to under ten minutes.
status=0
part() { timeout -s INT -k 5 "$1" "$python" "${@:2}" || { echo "Failed, or took over $1 s: ${*:2}" >&2; status=1; }; }
part 270 -m pytest -v -m gpu $(grep -rl --include='test_*.py' 'mark.gpu' tests)
part 60 scripts/benchmarks/kernels.py
part 250 scripts/benchmarks/random_weights.py
exit $status
