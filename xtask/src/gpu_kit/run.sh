#!/usr/bin/env bash
# Runs rucx's device tests and GPU benchmarks. `cargo xtask gpu-kit` packs it as `run`.
set -uo pipefail
shopt -s nullglob

usage() {
    cat <<END
Usage: run [--stand-in] [--list] [--report FILE] [--skip WORD]... [WORD]...

Runs the steps whose names contain a WORD, or all of them, within eight minutes.
Exits 1 if a test failed. A missed speed target is shown, and is no failure.

  --stand-in     Use the stand-in driver even if there is a GPU
  --list         Name the steps and stop
  --report FILE  Where the whole output goes [default: gpu-kit-report.txt]
  --skip WORD    Leave out the steps whose names contain WORD
END
}

# Each line is a kind of step, its name, its time limit in seconds, and its command.
steps() {
    local program filter transport case places
    # It is first, so that tests which hang cannot use up its time.
    step benchmark bench/transfers 90 "$kit/bin/rucx-bench-gpu" ${stand_in:+--quick}
    for program in "$kit"/tests/*/*; do
        filter=$(basename "$(dirname "$program")")
        step tests "test/${program##*/}" 150 "$program" "${filter#all}"
    done
    # Each C test starts CUDA anew, which takes about a second, so several run at once.
    for transport in sm tcp; do
        step tests "test/libucp-$transport" 120 \
            xargs -r -n 1 -P $((($(nproc) + 1) / 2)) -a "$kit/libucp-tests.txt" \
            env UCX_TLS=$transport,self LD_PRELOAD="$kit/lib/libucp.so.0" "$kit/bin/libucp-tests"
    done
    step example test/engine_pair 30 "$kit/bin/engine_pair"
    step program test/perftest-tag 30 "$kit/bin/rucx" perftest --pair -t tag_bw "${brief[@]}"
    step program test/perftest-allreduce 30 "$kit/bin/rucx" run -n 2 \
        "$kit/bin/rucx" perftest -t allreduce "${brief[@]}"
    step pytest test/python 180 env PYTHONPATH="$kit/python" python3 -m pytest -q -rf -m gpu "$kit/python/tests"
    step on_gpu bench/all-reduce 40 "$kit/bin/rucx-gpu-all-reduce"
    for places in gpu-gpu pool-pool gpu-heap heap-gpu; do
        step on_gpu "bench/ucx-$places" 40 env UCX_TLS=sm,self,cuda \
            "$kit/bin/ucp-gpu" "${places%-*}" "${places#*-}" "$kit/lib/libucp.so.0" "$kit/ucx/libucp.so.0"
    done
    for case in decode prefill; do
        step indexer "bench/indexer-$case" 30 "$kit/bin/indexer-bench" $case
        step torch "bench/torch-$case" 75 python3 "$kit/bin/indexer_peer.py" $case fp8 --device cuda
    done
}

# The kinds of step. Each runs its command with `limited`, and fails if the step has.

tests() {
    limited "$@"
    local status=$? returned skips
    returned=$(awk '/^test result: / { sum += $4 } END { print sum + 0 }' "$output")
    # A harness calls a skipped test "ok". The test's own line takes it out of that count.
    skips=$(sed -n "s|.*SKIPPED \([^ ]*: \)|$name: \1|p" "$output" | sort -u -k2,2)
    [[ -z $skips ]] || mapfile -t -O ${#skipped[@]} skipped <<<"$skips"
    ((passed += returned - $(grep -c . <<<"$skips")))
    mapfile -t -O ${#failed[@]} failed < <(sed -n "s|^test \([^ ]*\) \.\.\. FAILED.*|$name: \1|p" "$output")
    ((status != 0 || returned > 0)) || { cause="it ran no test" && return 1; }
    return $status
}

# Its figures are those of a debug build, so only its complaints are kept.
program() {
    limited bash -c 'exec "$@" >/dev/null' - "$@" && ((++passed))
}

example() {
    limited "$@" || return
    grep -q 'is on GPU' "$output" || { cause="it used no GPU" && return 1; }
    ((++passed))
}

benchmark() {
    limited "$@" && ((++passed))
    local status=$?
    [[ $stand_in ]] || figures+=$(<"$output")$'\n'
    return $status
}

on_gpu() {
    [[ -z $stand_in ]] || { skip "it only measures speed; needs hardware: an NVIDIA GPU" && return; }
    benchmark "$@"
}

pytest() {
    can_import torch pytest || return 0
    limited "$@"
    local status=$? count
    count=$(tail -n 1 "$output" | grep -o '[0-9]* passed')
    ((passed += ${count% *} + 0))
    mapfile -t -O ${#failed[@]} failed < <(sed -n "s|^FAILED \([^ ]*\).*|$name: \1|p" "$output")
    ((status != 0)) || [[ $count ]] || skip "PyTorch sees no GPU; install its build for CUDA"
    return $status
}

indexer() {
    [[ -z $stand_in ]] || { skip "the stand-in runs no tensor-core kernel; needs hardware: an NVIDIA GPU" && return; }
    limited "$@" && ((++passed)) && read_median || return
    indexer_us[$2]=$median_us
    figures+="indexer $2: $median_us us"$'\n'
}

# PyTorch is only a reference, so its failure is not rucx's.
torch() {
    local case=$3
    can_import torch || return 0
    limited "$@" && read_median || { skip "PyTorch gave no figure ($cause); see the report" && return; }
    figures+=$(awk -v case="$case" -v theirs="$median_us" -v ours="${indexer_us[$case]:-0}" 'BEGIN {
        printf "indexer %s in PyTorch: %s us", case, theirs
        if (ours > 0) printf "; ratio %.2f, target 3.0 %s", theirs / ours, (theirs / ours >= 3 ? "met" : "MISSED")
    }')$'\n'
}

# Skips the step unless PyTorch can run, and python3 has these packages.
can_import() {
    local package
    [[ -z $stand_in ]] || { skip "PyTorch does not run on the stand-in; needs hardware: an NVIDIA GPU" && return 1; }
    for package; do
        python3 -c 'import importlib.util as u, sys; exit(not u.find_spec(sys.argv[1]))' "$package" 2>/dev/null ||
            { skip "python3 has no $package; pip install $package" && return 1; }
    done
}

read_median() {
    median_us=$(sed -n 's/.*"median_us": *\([0-9.]*\).*/\1/p' "$output" | tail -n 1)
    [[ $median_us ]] || { cause="it printed no median_us" && return 1; }
}

skip() {
    skipped+=("$name: $1")
    verdict=skipped
}

# Runs a command for the step's time limit, or for what is left of the kit's.
limited() {
    local seconds=$((limit < total_limit - SECONDS ? limit : total_limit - SECONDS)) status
    ((seconds > 0)) || { cause="the kit's time was used up" && return 1; }
    # `timeout` leads a process group of its own, so what the command leaves behind can be ended.
    timeout --kill-after=5 $seconds "$@" </dev/null >"$output" 2>&1 &
    group=$!
    wait "$group" 2>>"$output"
    status=$?
    end_group
    cause="exit status $status"
    ((status != 124)) || cause="stopped after $seconds s"
    return $status
}

end_group() {
    [[ -z $group ]] || kill -KILL -- "-$group" 2>/dev/null
    group=
}

matches() {
    local word
    for word in "${@:2}"; do [[ $1 == *"$word"* ]] && return; done
    return 1
}

step() {
    local kind=$1 name=$2 limit=$3 started=$SECONDS verdict=ok cause= failures=${#failed[@]}
    matches "$name" "${wanted[@]:-}" && ! matches "$name" "${unwanted[@]}" || return 0
    [[ -z $list ]] || { echo "$name" && return; }
    : >"$output"
    if ! "$kind" "${@:4}"; then
        verdict="FAILED: $cause"
        ((${#failed[@]} > failures)) || failed+=("$name: $cause")
        last_words+=$'\n'"---- $name ended with"$'\n'$(tail -n 20 "$output" | cut -c -300)$'\n'
    fi
    { printf '\n==== %s ====\n' "$name" && cat "$output"; } >>"$report"
    say "$(printf '%-26s %3d s  %s' "$name" $((SECONDS - started)) "$verdict")"
}

say() {
    printf '%s\n' "$@" | tee -a "$report"
}

# Loads the stand-in unless the host's driver shows a GPU, and says which it is.
choose_driver() {
    local found
    found=$(timeout 30 "$kit/bin/rucx" info -d 2>&1)
    if [[ -z $stand_in ]] && gpu=$(grep -m 1 '^  GPU 0: ' <<<"$found") && [[ ${gpu,,} != *stand-in* ]]; then
        banner="On ${gpu#*: }, with the $(grep '^CUDA driver' <<<"$found" | sed 's/:/ for version/')."
        return
    fi
    banner="ON THE STAND-IN DRIVER, NOT ON A GPU: this run shows nothing about hardware or speed."
    why_no_gpu=$(grep '^No CUDA' <<<"$found")
    stand_in=yes
    export CUDA_STAND_IN=${CUDA_STAND_IN:-abort}
    export LD_LIBRARY_PATH=$kit/stand-in${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

kit=$(dirname "$(readlink -f "$0")")
total_limit=470
brief=(-m cuda -s 8 -s 4M -n 10 -w 2 -E sleep)
report=gpu-kit-report.txt stand_in= why_no_gpu= list= group= figures= last_words= passed=0
wanted=() unwanted=() failed=() skipped=()
declare -A indexer_us
while (($#)); do
    case $1 in
    --stand-in) stand_in=yes ;;
    --list) list=yes ;;
    --report) (($# > 1)) && report=$2 && shift || { usage >&2 && exit 2; } ;;
    --skip) (($# > 1)) && unwanted+=("$2") && shift || { usage >&2 && exit 2; } ;;
    -h | --help) usage && exit ;;
    -*) usage >&2 && exit 2 ;;
    *) wanted+=("$1") ;;
    esac
    shift
done
chosen=$(list=yes steps)
[[ $chosen ]] || { echo "no step is left; \`run --list\` names them" >&2 && exit 2; }
[[ -z $list ]] || { echo "$chosen" && exit; }

: >"$report" && output=$(mktemp) || exit
trap 'end_group; rm -f "$output"' EXIT
export RUCX_TEST_DEVICE=cuda
choose_driver
say "$banner" ${why_no_gpu:+"$why_no_gpu"} "rucx $(<"$kit/commit"), $(date -u '+%F %R') UTC, $(uname -sr), $(nproc) CPUs"
steps

((${#skipped[@]} == 0)) || printf '%s\n' "" "==== skipped ====" "${skipped[@]}" >>"$report"
say "" "==== summary ====$last_words"
((${#skipped[@]} == 0)) || say "$(printf '%s\n' "${skipped[@]}" |
    sed -E 's/^([^ ]+: )+//' | sort | uniq -c | sed -E 's/^ *([0-9]+)/skipped \1 x/')"
((${#failed[@]} == 0)) || say "${failed[@]/#/FAILED }"
[[ -z $figures ]] || say "" "$figures"
say "$passed passed, ${#failed[@]} failed, ${#skipped[@]} skipped, in $SECONDS s. The report is $report." "$banner"
((${#failed[@]} == 0))
