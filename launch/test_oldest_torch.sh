#!/usr/bin/env bash
# Runs the layout tests on the oldest torch that pyproject.toml accepts, after launch/test.sh has
# made .venv. That torch takes 4.5 GB beside .venv's own. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

oldest=$(grep -oP '"torch>=\K[0-9.]+' pyproject.toml)
target=$PWD/.venv/torch-$oldest
if [[ ! -e $target/installed ]]; then
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --upgrade \
        --target "$target" "torch==$oldest"
    touch "$target/installed"
fi

# The ranks that the tests start inherit this.
export PYTHONPATH=$target
.venv/bin/python -c 'import sys, torch
assert torch.__version__.startswith(sys.argv[1]), f"{torch.__file__} is not torch {sys.argv[1]}"
print("torch", torch.__version__)' "$oldest"
exec .venv/bin/python -m pytest tests/parallel/test_layouts.py tests/training/test_layouts.py \
    tests/parallel/test_pipeline_schedule.py tests/test_torch_internals.py "$@"
