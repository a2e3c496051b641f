"""Going on with a run that this command has already begun: after a failure, or in a requeued job."""

import json
import os
from dataclasses import replace
from pathlib import Path

from megaflow.atomic import write_atomically
from megaflow.checkpoint.store import Store
from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.preflight.setup import Setup

# A file that lasts from one allocation of a Slurm job to the next.
_RECORD_VARIABLE = "MEGAFLOW_JOB_RECORD"
# They may hold the time, as the quickstart's do.
_NAMING_KEYS = "project_name", "experiment_name", "default_local_dir"


def can_requeue() -> bool:
    return bool(os.environ.get(_RECORD_VARIABLE))


def record_run(config: Config, restarts: int) -> None:
    if record := os.environ.get(_RECORD_VARIABLE):
        names = {f"trainer.{key}": getattr(config.trainer, key) for key in _NAMING_KEYS}
        try:
            write_atomically(Path(record), json.dumps({"names": names, "restarts": restarts}))
        except OSError as error:
            raise UserError(
                f"cannot write {record} ({error.strerror}), by which a requeued job finds its run; "
                "give the job a working directory that it can write to, with sbatch --chdir"
            ) from None


def recorded_run(setup: Setup) -> tuple[Setup | None, int]:
    """Return the run that an earlier allocation of this job began, and the restarts that it has used."""
    record = os.environ.get(_RECORD_VARIABLE)
    if not record or not os.path.exists(record):
        return None, 0
    facts = json.loads(Path(record).read_bytes())
    return replace(setup, config=with_values(setup.config, facts["names"])), facts["restarts"]


def continued(setup: Setup) -> Setup:
    """Whatever the mode, the first start left only this run's checkpoints in the folder. Without one, start over."""
    mode = "resume_path" if setup.config.trainer.resume_mode == "resume_path" else "disable"
    mode = "auto" if last_checkpoint(setup.config) else mode
    return replace(setup, config=with_values(setup.config, {"trainer.resume_mode": mode}))


def last_checkpoint(config: Config) -> Path | None:
    folder = Path(config.trainer.default_local_dir).expanduser().absolute()
    checkpoint = Store(folder).latest()[0] if folder.is_dir() else None
    return checkpoint.folder if checkpoint else None
