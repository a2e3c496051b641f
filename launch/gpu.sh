#!/usr/bin/env bash
# Usage: launch/gpu.sh [PART ...] [--minutes N] [--results FOLDER] [--list] [--small]
# Tests and measures megaflow on this machine's GPUs. See --help, and docs/gpus.md.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec python -P -m gpu_box "$@"
