#!/usr/bin/env bash
# Installs treadle from this checkout into .venv, at the tested versions. Its argument is an extra, such as "[dev]".
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".${1:-}"

# The tests of video need torchvision. tests/startup/cpu_torchvision.py says why it has a folder of its own.
if [ "${1:-}" = "[dev]" ]; then
  .venv/bin/python -m pip install --quiet --constraint constraints.txt \
    --no-deps --upgrade --target .venv/test-packages torchvision
fi
