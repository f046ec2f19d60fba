#!/usr/bin/env bash
# Installs what the tests need, and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh "[dev]"
# The models are too small for threads. Where a test asks for some, those that wait must not spin.
export OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
# A file's tests stay together, since they share baselines. tests/conftest.py sets the order of the files.
.venv/bin/python -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not extended" "$@"
