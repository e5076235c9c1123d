#!/usr/bin/env bash
# Runs every stage on small models. Arguments are passed on as settings.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python -m specalign "$@"
