#!/usr/bin/env bash
# Installs the last commit as a wheel and from a git URL, each in a new environment elsewhere, and runs the quick start.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
python3 -m pip wheel --quiet --no-deps "git+file://$checkout"

for source in ./treadle-*.whl "git+file://$checkout"; do
  rm -rf env examples runs
  python3 -m venv env
  env/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$source"
  mkdir examples && cp -r "$checkout/examples/quickstart" examples
  env/bin/treadle train examples/quickstart/recipe.yaml
  env/bin/treadle generate runs/quickstart --prompt "Please put aside 14 skeins of turquoise cashmere for me." |
    python3 -m json.tool --compact
  echo "$source passes."
done
