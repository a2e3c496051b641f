#!/usr/bin/env bash
# Usage: launch/quickstart.sh [key=value ...]
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
exec megaflow train quickstart "$@"
