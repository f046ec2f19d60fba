#!/usr/bin/env bash
# Trains against real vLLM servers, which it starts on loopback and stops again. It takes a few minutes and 8 GB.
# VLLM_PYTHON is the Python of an environment that has vLLM; docs/vllm.md says how to make one.
set -euo pipefail
cd "$(dirname "$0")/.."
: "${VLLM_PYTHON:?Set it to the Python of an environment that has vLLM}"
scripts/install.sh "[dev]"
.venv/bin/python -m pytest -q tests/sampling/test_real_vllm.py "$@"
