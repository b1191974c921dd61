#!/usr/bin/env bash
# Makes .venv if there is none, and installs this checkout in it, at the versions in
# constraints.txt. An argument names extras: launch/install.sh wandb,plot
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -x .venv/bin/pip ]]; then
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "This needs Python 3.11 or later. Name one: PYTHON=python3.12 $0" >&2
        exit 2
    }
    "$python" -m venv .venv
fi
echo "Installing into .venv. The first time takes a few minutes."
.venv/bin/python -m pip install --quiet --disable-pip-version-check \
    --constraint constraints.txt --editable ".${1:+[$1]}"
