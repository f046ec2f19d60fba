#!/usr/bin/env bash
# Tests the OpenEnv examples against real environment servers, on loopback. Arguments go to pytest.
# The maze is not in OpenEnv's package. To test it too, set OPENENV_CHECKOUT to the clone of docs/agent-examples.md.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh "[dev]"
# OpenEnv brings Gradio and another version of `mcp`, so it has an environment of its own, which borrows the rest.
env=build/openenv
[ -x $env/bin/python ] || .venv/bin/python -m venv $env
$env/bin/python -m pip install --quiet openenv==0.10.0 "$(grep ^huggingface.hub== constraints.txt)"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
echo "import site; site.addsitedir('$(.venv/bin/python -c "$packages")')" >"$($env/bin/python -c "$packages")/treadle.pth"
$env/bin/python -c "import openenv.core" # or the tests would only be skipped
OMP_NUM_THREADS=1 $env/bin/python -m pytest -q tests/examples/test_openenv.py "$@"
