#!/usr/bin/env bash
# Every GPU test and benchmark, from a checkout. It needs one CUDA device, pytest-xdist and no network.
# Each part has a time limit, and runs even if an earlier one fails. The limits add up to less than ten minutes.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
status=0

within() {
  timeout --kill-after 5 "$@" || {
    echo "Failed, or took more than $1 seconds: ${*:2}"
    status=1
  }
}

OMP_NUM_THREADS=1 within 250 python -m pytest -q -m gpu --numprocesses 8 --tb=short --show-capture=no -rfEs \
  tests/gpu tests/kernels
within 260 python benchmarks/gpu.py
within 60 python benchmarks/muon.py --model 8b --layers 8 --measure-perf
exit $status
