#!/usr/bin/env bash
# Trains on one node, with one rank for each visible GPU, or RANKS of them.
# Arguments are overrides for train.py:  launch/torchrun.sh data.train=data/web parallel.tp=2
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

# PYTHON, or else the checkout's environment, or else the active one.
python=${PYTHON:-$root/.venv/bin/python}
[[ -n ${PYTHON:-} || -x $python ]] || python=python3

# The ranks import this checkout, whatever is installed or in the current folder.
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1
exec "$python" "$root/train.py" --ranks "${RANKS:-gpu}" "$@"
