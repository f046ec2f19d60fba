#!/usr/bin/env bash
# Checks GGUF exports in real llama.cpp and Ollama. Arguments go to pytest. Run scripts/install.sh "[dev]" first.
set -euo pipefail
cd "$(dirname "$0")/.."

# Installs a program from conda-forge, unless it is on PATH.
# Each gets an environment of its own: in a shared one, Ollama loads llama.cpp's ggml library and crashes.
provide() {
  local program=$1 package=$2 prefix=$PWD/build/$1
  command -v "$program" >/dev/null && return
  [ -x "$prefix/bin/$program" ] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$package"
  export PATH="$PATH:$prefix/bin"
}

provide llama-server 'llama.cpp=9222=cpu*'
provide ollama 'ollama=0.24.0=cpu*'
exec .venv/bin/python -m pytest -q tests/programs "$@"
