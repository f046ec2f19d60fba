#!/usr/bin/env bash
# Installs treadle, tunes a small chat model to write orders as JSON, and shows an answer before and after.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh
export PATH="$PWD/.venv/bin:$PATH"

prompt="Please put aside 14 skeins of turquoise cashmere for me."
before=$(treadle generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "$prompt" --max-tokens 40)
treadle train examples/quickstart/recipe.yaml
after=$(treadle generate runs/quickstart --prompt "$prompt" --max-tokens 40)
printf '\nPrompt: %s\nBefore: %s\nAfter:  %s\n' "$prompt" "$before" "$after"
