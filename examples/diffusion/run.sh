#!/usr/bin/env bash
# Turns SmolLM2-135M-Instruct into a block-diffusion model that writes orders as JSON.
set -euo pipefail
cd "$(dirname "$0")/../.."
python examples/diffusion/make_rows.py
treadle train examples/diffusion/recipe.yaml
python examples/diffusion/score.py runs/diffusion
