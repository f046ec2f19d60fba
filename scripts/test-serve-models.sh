#!/usr/bin/env bash
# Checks that `treadle serve` gives SmolLM2's and SmolVLM's stock answers, for text, a tool call and an image.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHONPATH="src:tests/support:tests/startup" exec "${PYTHON:-.venv/bin/python}" scripts/serve_real_models.py
