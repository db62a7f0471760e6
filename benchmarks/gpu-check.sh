#!/usr/bin/env bash
# Builds the extension for this GPU in a temporary directory, then tests, sanitizes and times it.
# Needs nvcc, CMake, and Python 3.12 or later with this project's dependencies (torch 2.11 or later),
# scikit-build-core, nanobind, pytest and POT. DEVICE=cpu rehearses it without a GPU.
set -euo pipefail
python=$(command -v "${PYTHON:-python3}")
[[ $python == /* ]] || python=$PWD/$python
device=${DEVICE:-cuda}
data=()
[[ -z ${ROOT:-} ]] || data=(--root "$(realpath "$ROOT")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

capability='import torch; print("%d%d" % torch.cuda.get_device_capability())'
if [[ $device == cuda ]]; then CUDAARCHS=$("$python" -c "$capability"); else CUDAARCHS=75; fi
export CUDAARCHS
"$python" -m pip install --quiet --no-index --no-deps --no-build-isolation \
  --ignore-requires-python --target "$work" .
cp -r tests docs benchmarks buildtools pyproject.toml "$work"
cd "$work"
"$python" -m lightning_pcaug info

# Nothing is timed yet, so the tests and the sanitizers run side by side.
pytest=("$python" -m pytest -q --tb=short --disable-warnings --show-capture=no)
if [[ $device == cuda ]]; then pytest+=(-m cuda); else pytest+=(-m "not cuda" -k cpu); fi
for part in ops models augment data callbacks modules; do
  OMP_NUM_THREADS=2 "${pytest[@]}" "tests/$part" > "$part.log" 2>&1 &
done
if [[ $device == cuda ]] && command -v compute-sanitizer > /dev/null; then
  small='(any_size and (33 or 65)) or (geometry and clusters-0.01-False) or non_finite or twice or (multiscale and usual)'
  for tool in memcheck racecheck synccheck; do
    OMP_NUM_THREADS=2 compute-sanitizer --tool "$tool" --kernel-name kns=pcaug --error-exitcode 1 \
      "${pytest[@]}" -k "$small or 9-5-35 or test_small or (wide_scenes and 160) or copy_is" tests/ops > "$tool.log" 2>&1 &
  done
else
  echo "compute-sanitizer: not run"
fi
status=0
for job in $(jobs -p); do wait "$job" || status=1; done
tail -n $((status ? 60 : 2)) ./*.log

measure() { "$python" -m "benchmarks.$1" "${@:2}" --device "$device" "${data[@]}" || status=1; }
if [[ $device == cuda ]]; then
  measure multiscale
  measure steps
  measure networks --sizes 24x1024 8x256 --repeats 3
  "$python" -m benchmarks.scenes batch --device cuda || status=1
else
  measure multiscale --pairs 1 --points 2048
  measure steps --size 4x64 --count 3 --variants "eager, float32"
  measure networks --sizes 4x64 --repeats 3
fi
measure neighbours
measure matching peers growth families distances
exit $status
