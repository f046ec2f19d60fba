#!/usr/bin/env bash
# Runs the tests on the oldest torch and transformers that treadle supports. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
env=build/oldest
[ -x $env/bin/python ] || python3 -m venv $env
# The interpreter of that torch's Triton fails with NumPy 2.4. Tests list the chat templates that the pinned TRL ships.
trl=$(grep ^trl== constraints.txt)
$env/bin/python -m pip install --quiet torch==2.11.0 torchvision timm transformers==5.17.0 "numpy<2.4" "$trl" --editable ".[dev]"
OMP_NUM_THREADS=1 $env/bin/python -m pytest -q --numprocesses 2 --dist loadfile "$@"
