#!/usr/bin/env bash
# Every GPU test and benchmark, from a checkout. It needs one CUDA device and no network.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
python -m pytest -q -m gpu --tb=short --show-capture=no
tests=$?
python benchmarks/gpu.py && python benchmarks/muon.py --model 8b --layers 8 --measure-perf && exit $tests
