#!/usr/bin/env bash
# Installs treadle from this checkout into .venv, at the tested versions. Its argument is an extra, such as "[dev]".
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".${1:-}"

# The tests of video need torchvision. PyPI's is built for CUDA: beside a CPU-only torch its compiled operators do not
# load, and registering their shapes then stops the import. The processors use none of them.
if [ "${1:-}" = "[dev]" ]; then
  .venv/bin/python -m pip install --quiet --constraint constraints.txt torchvision
  .venv/bin/python -c "import torchvision" 2>/dev/null ||
    : > "$(echo .venv/lib/python*/site-packages)/torchvision/_meta_registrations.py"
fi
