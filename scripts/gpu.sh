#!/usr/bin/env bash
# Runs the GPU benchmarks and tests on random weights, and ends with one Markdown table, whatever has failed. Only that
# report goes to stdout, so `scripts/gpu.sh > report.md` gives the file to send us. No GPU has run it yet.
#
# It installs and downloads nothing. It needs about 55 GB of GPU memory, and a Python with torch, transformers, peft,
# Triton, numpy and pytest. Set PYTHON to choose that Python. It is meant to take under 8 minutes on an H100, and stops
# after TIME_LIMIT seconds. Any arguments go to scripts/benchmarks/random_weights.py.
set -uo pipefail

cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
export HF_HUB_OFFLINE=1
python=${PYTHON:-python3}
time_limit=${TIME_LIMIT:-570}
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This needs a CUDA GPU.")' || exit

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
report=$folder/report.md
log=$folder/log
status=0

# Usage: add_row NAME RESULT NOTE
add_row() {
    echo "| ${1//|//} | $2 |  |  | ${3//|//} |" >>"$report"
}

# Usage: run_python SECONDS ARGUMENT...
# A failure sets the script's exit status and `failure`, but does not stop the later commands.
run_python() {
    local limit_seconds=$(($1 > 0 ? $1 : 1))
    shift
    timeout -s INT -k 5 "$limit_seconds" "$python" "$@" 2>&1 | tee "$log" >&2
    local exit_status=$?

    case $exit_status in
        0) return 0 ;;
        124) failure="took over $limit_seconds s; raise TIME_LIMIT" ;;
        137) failure="killed, for lack of memory or after $limit_seconds s" ;;
        *) failure="exit status $exit_status: $(grep . "$log" | tail -n 1)" ;;
    esac
    status=1
    return 1
}

# The tests get the time that the benchmarks leave.
if ! run_python $((time_limit * 7 / 10)) scripts/benchmarks/random_weights.py --report "$report" "$@"; then
    [[ -s $report ]] || printf '|  | measured | limit | goal | note |\n| --- | --: | --: | --: | --: |\n' >"$report"
    # If every row has run, the failed ones already show their errors.
    if grep -q -e '| not run |' -e 'the process ended' "$report" || ! grep -q '| FAILED |' "$report"; then
        add_row "the benchmarks" FAILED "$failure"
    fi
fi

# Only the files with GPU tests are collected, since the others may import packages that this Python lacks.
gpu_test_files=$(grep -rl --include='test_*.py' 'mark.gpu' tests)

# pytest cuts the errors in its summary to the terminal's width.
pytest_options=(-v -rfE --color=no --continue-on-collection-errors -m gpu)
if COLUMNS=300 run_python $((time_limit - SECONDS)) -m pytest "${pytest_options[@]}" $gpu_test_files; then
    add_row "the GPU tests" passed "$(tail -n 1 "$log" | tr -d =)"
else
    add_row "the GPU tests" FAILED "${failure//=/}"
    while read -r _ summary; do
        add_row "${summary%% - *}" FAILED "${summary#* - }"
    done < <(grep -E '^(FAILED|ERROR) tests/' "$log")
fi

echo >&2
cat "$report"
exit $status
