#!/usr/bin/env bash
# Train on one node. From the checkout: sbatch slurm/train.sbatch RECIPE [key=value ...]
#SBATCH --job-name=megaflow
#SBATCH --nodes=1
#SBATCH --exclusive
set -euo pipefail
if [ "${SLURM_JOB_NUM_NODES:-1}" -gt 1 ]; then
  echo "This script uses one node. For more, start a Ray cluster and set RAY_ADDRESS: see docs/placement.md." >&2
  exit 2
fi
# Slurm runs a copy of this file, so the checkout is found from where the job was submitted.
# shellcheck source=launch/environment.sh
source "${SLURM_SUBMIT_DIR:-.}/launch/environment.sh"
exec megaflow train "$@"
