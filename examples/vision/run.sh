#!/usr/bin/env bash
# Teaches SmolVLM-256M-Instruct a shop's names for coloured shapes.
set -euo pipefail
cd "$(dirname "$0")/../.."
python examples/vision/make_rows.py
treadle eval examples/vision/recipe.yaml --step 0
treadle train examples/vision/recipe.yaml
treadle generate runs/vision --image examples/vision/pictures/127.png --prompt "Name this article."
