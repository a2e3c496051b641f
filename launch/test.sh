#!/usr/bin/env bash
# Usage: launch/test.sh [pytest arguments]
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$root"
exec python -m pytest "$@"
