#!/usr/bin/env bash
# Installs the test extras, then lints, checks types and imports, and runs the tests.
# Arguments go to pytest. The daily subset is: launch/test.sh -m "not slow"
set -euo pipefail
cd "$(dirname "$0")/.."

launch/install.sh test
tests/interop/install_old_transformers.sh
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
mypy
lint-imports
exec pytest "$@"
