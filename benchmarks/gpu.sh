#!/usr/bin/env bash
# Every GPU test and benchmark, from a checkout, in parts of under nine minutes. It needs one CUDA device and no network.
#
#   benchmarks/gpu.sh            all parts, the most telling first
#   benchmarks/gpu.sh PART ...   those parts, or single jobs of them
#   benchmarks/gpu.sh --list     the parts and their jobs
#
# The results are merged into one JSON file. `--help` has the other options.
# It runs on the active environment's python3, or on $PYTHON.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH="$root/src:$root/benchmarks${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
exec "${PYTHON:-python3}" -P -m gpu "$@"
