#!/usr/bin/env bash
# Installs treadle from this checkout into .venv, at the tested versions. Its argument is an extra, such as "[dev]".
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".${1:-}"
