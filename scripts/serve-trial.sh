#!/usr/bin/env bash
# 64 clients against `treadle serve` for five minutes: no wrong or lost answer, and flat memory. --help lists the options.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHONPATH="src:tests/support" exec "${PYTHON:-.venv/bin/python}" scripts/serve_trial.py "$@"
