#!/usr/bin/env bash
# Usage: launch/gpu-engine.sh [arguments of benchmarks/gpu_engine.py]
# The training engine's GPU tests, then its benchmark. It installs nothing, and uses the `python` on PATH, which needs
# only torch, transformers, pytest and megatron-core.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU here")'
python -m pytest -m gpu tests/training
exec python benchmarks/gpu_engine.py "$@"
