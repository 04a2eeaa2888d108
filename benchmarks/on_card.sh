#!/usr/bin/env bash
# Hardware tests, the benchmark and the tuning sweep inside 10 minutes, most important first.
# Usage: benchmarks/on_card.sh [output folder]. Uses the `python3` on the path; installs nothing.
set -uo pipefail
cd "$(dirname "$0")/.."
output=${1:-results}
mkdir -p "$output"
export PYTHONPATH=.:kernels:benchmarks XLA_PYTHON_CLIENT_PREALLOCATE=false
status=0

stage() { # name, seconds, arguments for Python
    timeout --kill-after=2 "$2" python3 "${@:3}" >"$output/$1.log" 2>&1 || { status=1; echo "$1 FAILED"; }
    tail -n 30 "$output/$1.log"
}

stage tests 150 -m pytest -q -p no:cacheprovider tests/kernels/test_pallas_kernels.py
stage benchmark 250 -m jaxact_benchmarks --minutes 3.7 --output "$output" \
    --functions softmax logsumexp "integer cross-entropy" --widths 131072 32768 50257 4096
stage tuning 125 -m jaxact_benchmarks.tune --minutes 1.7 --output "$output"
stage clusters 55 -m jaxact_benchmarks.tune --clusters --minutes 0.7 --output "$output"
exit $status
