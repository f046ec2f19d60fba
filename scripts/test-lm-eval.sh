#!/usr/bin/env bash
# Checks that lm-eval scores SmolLM2 through `treadle serve` as it does through transformers. It takes a few minutes.
# lm-eval gets an environment of its own, which borrows torch and the rest from .venv: run scripts/install.sh "[dev]" first.
set -euo pipefail
cd "$(dirname "$0")/.."
env=${LM_EVAL_ENV:-build/lm-eval}
site='import sysconfig; print(sysconfig.get_path("purelib"))'
[ -x "$env/bin/python" ] || .venv/bin/python -m venv "$env"
.venv/bin/python -c "$site" >"$("$env/bin/python" -c "$site")/borrowed.pth"
"$env/bin/python" -m pip install --quiet "lm-eval[api]==0.4.13"
PYTHONPATH=src TQDM_DISABLE=1 exec "$env/bin/python" scripts/lm_eval_trial.py "$@"
