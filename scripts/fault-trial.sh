#!/usr/bin/env bash
# Kills runs at random moments, and checks that each ends with the unbroken run's weights. --help lists the options.
set -euo pipefail
cd "$(dirname "$0")/.."
OMP_NUM_THREADS=1 PYTHONPATH="src:tests/support" exec "${PYTHON:-.venv/bin/python}" scripts/fault_trial.py "$@"
