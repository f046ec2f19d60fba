#!/usr/bin/env bash
# Installs treadle from this checkout into .venv, at the tested versions. Its argument is an extra, such as "[dev]".
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv

# uv is several times as fast as pip, and is used if .venv has it. It does not read pip's settings, so it is given them.
uv=()
if [ -x .venv/bin/uv ]; then
  uv=(.venv/bin/uv pip install --python .venv/bin/python)
  settings=$(.venv/bin/python -m pip config list)
  for option in index-url find-links; do
    for place in $(sed -n "s/^[^=]*\.$option='\(.*\)'$/\1/p" <<<"$settings" | sed -n 1p); do
      uv+=("--$option" "$place")
    done
  done
fi

install() {
  local arguments=(--quiet --constraint constraints.txt "$@")
  if [ -x .venv/bin/uv ] && "${uv[@]}" "${arguments[@]}"; then
    return
  fi
  .venv/bin/python -m pip install "${arguments[@]}"
}

install --editable ".${1:-}"

# The tests of video need torchvision, and those of Gemma 3n need timm, which imports it.
# tests/startup/cpu_torchvision.py says why they have a folder of their own.
if [ "${1:-}" = "[dev]" ]; then
  install --no-deps --upgrade --target .venv/test-packages torchvision timm
fi
