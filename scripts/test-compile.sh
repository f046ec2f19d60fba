#!/usr/bin/env bash
# Runs the tests of fp8, and those of compilation with generated code. It needs a C++ compiler. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh "[dev]"
# torchao stays out of .venv: wherever it is installed, transformers imports it in every process.
.venv/bin/python -m pip install --quiet --constraint constraints.txt --no-deps --upgrade --target build/torchao torchao
export PYTHONPATH="$PWD/build/torchao${PYTHONPATH:+:$PYTHONPATH}" TREADLE_SLOW_TESTS=1 OMP_NUM_THREADS=1
.venv/bin/python -m pytest -q tests/training/test_precision.py tests/kernels/test_libraries.py \
    tests/models/test_block_compile.py tests/models/tiling -m "not gpu" -k "fp8_is or fp8_matmuls or block_compile" "$@"
