#!/usr/bin/env bash
# Usage: launch/submit.sh [--address=http://HEAD:8265] RECIPE [key=value ...]
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
exec python -P -m megaflow.cli.submit "$@"
