#!/usr/bin/env bash
# Creates the virtual environment $1 with the Python that .python-version names.
# uv finds that interpreter or downloads it. $PYTHON, of any version, only installs uv.
set -euo pipefail
version=$(cat "$(dirname "$0")/../.python-version")
environment=$1
[[ $environment == /* ]] || environment=$PWD/$environment
python=$(command -v "${PYTHON:-python3}")
[[ $python == /* ]] || python=$PWD/$python
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
# Inside the checkout, pyenv would read .python-version, and fail if it lacks that version.
cd "$temporary_directory"

if ! uv=$(command -v uv); then
  "$python" -m venv bootstrap
  bootstrap/bin/pip install --quiet uv
  uv=bootstrap/bin/uv
fi
"$uv" venv --python "$version" "$environment"
"$environment/bin/python" -m ensurepip --default-pip > /dev/null
