#!/usr/bin/env bash
# Builds, tests and times everything on a GPU machine, with no network. docs/gpu.md has the details.
#
#   [STAGES="first graphs"] [QUICK=1] benchmarks/gpu.sh [RESULTS_DIRECTORY [WHEEL_DIRECTORY]]
#
# Each figure is in gpu.json as soon as it is measured, and a later call adds to that file.
set -uo pipefail
all="first build doctor graphs bandwidth loops paths kernels dropins likelihood resources values sanitizer"
stages=${STAGES:-$all}
results=$(realpath -m "${1:-benchmarks/results}")
wheels=${2:+$(realpath "$2")}
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
tests=("$python" -m pytest -v -p no:cacheprovider -m "not slow")
timed=("$python" -m pytest -v -p no:cacheprovider --device cuda ${QUICK:+--quick} --append --results "$results/gpu.json")
kernel_tests=(tests/kernels tests/engine tests/likelihood tests/test_ops*.py)
[ -z "${QUICK:-}" ] || kernel_tests=(tests/kernels/test_trace.py::test_strided_operands)

# Runs a command with a timeout in seconds. QUICK=1 disables the timeout.
run_with_timeout() {
  timeout --signal=INT --kill-after=5 "$([ -n "${QUICK:-}" ] && echo 0 || echo "$1")" "${@:2}" &
  running=$!
  wait $running
}

run_stage() {
  case $1 in
    # Triton needs no build, so it gives the first figures.
    first) SDEKERN_BACKEND=triton run_with_timeout 100 "${timed[@]}" benchmarks/test_loops.py \
      -k "whole_run and MLP and not compile and not diffusers" ;;
    build) run_with_timeout 180 "$python" setup.py -q build_ext --inplace ;;
    doctor) run_with_timeout 60 "$python" -m sdekern doctor ;;
    graphs) run_with_timeout 90 "${tests[@]}" tests/gpu/test_gpu_graphs.py ;;
    paths) run_with_timeout 120 "${tests[@]}" tests/gpu --ignore tests/gpu/test_gpu_graphs.py ;;
    kernels) run_with_timeout 150 "${timed[@]}" benchmarks/test_host_cost.py benchmarks/test_kernels.py ;;
    bandwidth | loops | dropins | likelihood | resources) run_with_timeout 120 "${timed[@]}" "benchmarks/test_$1.py" ;;
    values) run_with_timeout 240 "${tests[@]}" -k "cuda or triton" "${kernel_tests[@]}" ;;
    # Without torch's caching allocator, the sanitizer sees each tensor's true bounds.
    sanitizer)
      command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not on PATH."; return; }
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_with_timeout 90 compute-sanitizer --error-exitcode 1 \
        "${tests[@]}" -k cuda "${kernel_tests[0]}" ;;
  esac
}

for name in $stages; do
  [[ " $all " == *" $name "* ]] || { echo "Unknown stage $name. Choose from: $all" >&2; exit 2; }
done
"$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'No CUDA device.')" || exit
mkdir -p "$results"
if [ -n "$wheels" ]; then
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  "$python" -m pip install -q --no-index --no-deps --no-compile --target "$site" "$wheels"/*.whl || exit
  PYTHONPATH=$PYTHONPATH:$site
fi

trap 'kill "${running:-}" 2>/dev/null; exit 130' INT TERM
failed=()
for name in $stages; do
  echo "== $name"
  if run_stage "$name" >"$results/$name.log" 2>&1; then status=passed; else
    status="failed or timed out"
    failed+=("$name")
  fi
  tail -n 8 "$results/$name.log"
  echo "$name $status, at $SECONDS s" | tee -a "$results/stages.log"
done
[ ${#failed[@]} -eq 0 ] || { echo "Failed or timed out: ${failed[*]}"; exit 1; }
