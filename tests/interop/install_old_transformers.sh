#!/usr/bin/env bash
# Puts the last transformers 4 beside .venv's own, for the tests that load exports there.
set -euo pipefail
cd "$(dirname "$0")/../.."

target=.venv/old-transformers
[[ -d $target/transformers-4.57.6.dist-info ]] ||
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
        --target "$target" transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
