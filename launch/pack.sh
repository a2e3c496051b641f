#!/usr/bin/env bash
# Usage: launch/pack.sh FOLDER [--slim CAPABILITY] [--from-box FILE] [--part-mb N] [--compression zstd|gzip|none]
# Packs the project, its environment and the quickstart's model for a machine without a network. See docs/gpus.md.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec python -P -m gpu_box.pack "$@"
