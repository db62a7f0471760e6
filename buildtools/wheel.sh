#!/usr/bin/env bash
# Builds a manylinux abi3 wheel with the CUDA kernels into dist/.
# conda-forge supplies Python, and a compiler that targets an old glibc.
set -euo pipefail
cd "$(dirname "$0")/.."
glibc=2.28  # as torch's own wheels
if [[ $(uname -sm) != "Linux x86_64" ]]; then
  echo "The portable wheel is built on, and for, x86-64 Linux." >&2
  exit 1
fi
if ! conda=$(type -P micromamba || type -P mamba || type -P conda); then
  echo "The portable wheel needs micromamba, mamba or conda on PATH, to fetch its compiler." >&2
  exit 1
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
create() { "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"; }

create "$work/gcc" gxx=13 "sysroot_linux-64=$glibc" patchelf
export PATH=$work/gcc/bin:$PATH CXX=$work/gcc/bin/g++ CUDAHOSTCXX=$work/gcc/bin/g++
export PCAUG_CUDA=${PCAUG_CUDA:-FETCH}
# The caller's flags, such as -march=native, would tie the wheel to this machine.
unset CXXFLAGS CPPFLAGS CUDAFLAGS CMAKE_ARGS
# An old system's libstdc++ lacks what this compiler uses, so a private copy is linked in.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL"

version=$(cat .python-version)
create "$work/python" "python=$version" pip
python=$work/python/bin/python
"$python" -m pip install --quiet auditwheel wheel
# CMake finds the stable ABI from 3.26.
"$python" -m pip wheel . --no-deps --wheel-dir "$work/built" \
  -Cwheel.py-api="cp${version/./}" -Ccmake.version=">=3.26"

# This compiler writes its own directory into every library's search path.
"$python" -m wheel unpack "$work"/built/*.whl --dest "$work/unpacked"
patchelf --remove-rpath "$work"/unpacked/*/lightning_pcaug/_C*.so
"$python" -m wheel pack "$work"/unpacked/* --dest-dir "$work/built"

# torch has loaded its libgomp by then. A bundled one would be a second pool of threads.
"$python" -m auditwheel repair "$work"/built/*.whl --wheel-dir dist \
  --plat "manylinux_${glibc/./_}_x86_64" --only-plat --exclude libgomp.so.1
