#!/usr/bin/env bash
# Runs the tests that need a GPU, and fails if there is none.
# Arguments go to pytest:  launch/test_gpu.sh -n 6 --dist loadfile
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
"$python" -c 'import torch, triton
assert torch.cuda.is_available(), "torch sees no GPU, so every test would be skipped"
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")'
exec "$python" -m pytest -m gpu -rs "$@"
