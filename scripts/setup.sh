#!/usr/bin/env bash
# Makes .venv if it is missing, and installs into it whenever pyproject.toml or this script has changed.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
wanted=$(cat pyproject.toml scripts/setup.sh | cksum)
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
    .venv/bin/python -m pip install torch==2.13.0 -e '.[dev]'
    echo "$wanted" > .venv/installed
fi
