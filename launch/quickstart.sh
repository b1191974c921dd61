#!/usr/bin/env bash
# Makes .venv, installs the package and trains the tiny model on the CPU.
# Arguments are overrides for train.py.
set -euo pipefail
cd "$(dirname "$0")/.."

launch/install.sh
CUDA_VISIBLE_DEVICES='' exec .venv/bin/python train.py "$@"
