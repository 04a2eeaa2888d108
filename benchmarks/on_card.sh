#!/usr/bin/env bash
# Hardware tests, the benchmarks and the tuning sweep inside 10 minutes, most important first.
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

stage tests 110 -m pytest -q -p no:cacheprovider --numprocesses=auto --maxprocesses=12 \
    --dist=worksteal tests/kernels/test_pallas_kernels.py tests/kernels/xla \
    tests/functions/test_masked_and_extreme_rows.py tests/functions/test_row_functions.py
stage programs 90 -m jaxact_benchmarks.whole_programs --output "$output"
stage benchmark 200 -m jaxact_benchmarks --minutes 2.9 --output "$output" \
    --functions softmax logsumexp "integer cross-entropy" --widths 131072 50257 4096
stage head 60 -m jaxact_benchmarks.head --dtype bfloat16 --output "$output"
stage tuning 80 -m jaxact_benchmarks.tune --minutes 0.8 --output "$output"
stage clusters 45 -m jaxact_benchmarks.tune --clusters --minutes 0.5 --output "$output"
exit $status
