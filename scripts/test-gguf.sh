#!/usr/bin/env bash
# Checks GGUF exports in real llama.cpp and Ollama. Arguments go to pytest. Run scripts/install.sh "[dev]" first.
# Unless both programs are on PATH, micromamba installs them from conda-forge into build/gguf-programs.
set -euo pipefail
cd "$(dirname "$0")/.."
if ! command -v llama-server >/dev/null || ! command -v ollama >/dev/null; then
  programs=$PWD/build/gguf-programs
  [ -x "$programs/bin/ollama" ] ||
    micromamba create --yes --quiet --prefix "$programs" --channel conda-forge 'llama.cpp=9222=cpu*' 'ollama=0.24.0=cpu*'
  export PATH="$PATH:$programs/bin"
fi
exec .venv/bin/python -m pytest -q tests/programs "$@"
