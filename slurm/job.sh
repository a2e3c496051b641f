# shellcheck shell=bash
# Sourced by the sbatch scripts, with a megaflow command and its arguments.

checkout=$(dirname "${BASH_SOURCE[0]}")/..
trap 'export MEGAFLOW_JOB_WARNED=1' USR1 # the warning may come during set-up
if [ -n "${MEGAFLOW_CONTAINER:-}" ]; then
  exec python3 "$checkout/megaflow/jobs/slurm.py" "$@"
fi
# shellcheck source=launch/environment.sh
source "$checkout/launch/environment.sh"
exec python -P -m megaflow.jobs.slurm "$@"
