#!/usr/bin/env bash
# Makes .venv, installs the package and trains the tiny model on the CPU.
# Arguments are overrides for train.py.
set -euo pipefail
cd "$(dirname "$0")/.."

launch/install.sh
# On a busy login node, threads that spin as they wait for each other make a step far slower.
export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-PASSIVE}
CUDA_VISIBLE_DEVICES='' exec .venv/bin/python train.py "$@"
