#!/usr/bin/env bash
# From the checkout: sbatch --account=A --partition=P slurm/convert.sbatch SOURCE TARGET [options]
#SBATCH --job-name=megaflow-convert
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail
# Slurm runs a copy of this file, so the checkout is found from where the job was submitted.
# shellcheck source=slurm/job.sh
source "${MEGAFLOW_CHECKOUT:-${SLURM_SUBMIT_DIR:-.}}/slurm/job.sh" convert "$@"
