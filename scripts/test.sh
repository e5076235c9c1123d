#!/usr/bin/env bash
# Runs the fast tests, and the GPU tests if there is a GPU. Arguments are passed on to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
.venv/bin/python -m compileall -q specalign
exec .venv/bin/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder "$@"
