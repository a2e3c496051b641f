#!/usr/bin/env bash
# The static checks: style, types, import direction and shell scripts.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$root"
ruff check .
ruff format --check .
mypy
lint-imports
shellcheck --external-sources .ci/run launch/*.sh slurm/* examples/*.sh
