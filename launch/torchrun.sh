#!/usr/bin/env bash
# Trains on one node, with one rank for each visible GPU, or RANKS of them.
# Arguments are overrides for train.py:  launch/torchrun.sh model=mamba2_2_7b parallel.tp=2
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

# PYTHON, or else the checkout's environment, or else the active one.
python=${PYTHON:-$root/.venv/bin/python}
[[ -n ${PYTHON:-} || -x $python ]] || python=python3

# Left to itself, torchrun dies on SIGUSR1, and kills a worker that needs over 30 s to save.
# Only torch 2.13 and later can be told to wait longer; older ones ignore the variable.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -m mamba2_megatron.cli.torchrun \
    --standalone --local-addr=127.0.0.1 --nproc-per-node="${RANKS:-gpu}" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$root/train.py" "$@"
