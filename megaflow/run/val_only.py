"""Validate a model or a checkpoint as training would, without changing the run that it belongs to."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from megaflow.checkpoint.store import Store
from megaflow.config.keys import with_values
from megaflow.errors import UserError
from megaflow.preflight.setup import Setup
from megaflow.tracking.console import notice, say
from megaflow.tracking.folder import logged_rows


def for_validation_alone(setup: Setup) -> Setup:
    """Return a run that starts where this one would, but in a new folder inside this one's."""
    trainer = setup.config.trainer
    run_folder = Path(trainer.default_local_dir).expanduser().absolute()
    checkpoint = None if trainer.resume_mode == "disable" else trainer.resume_from_path
    if trainer.resume_mode == "auto" and not checkpoint and run_folder.is_dir():
        checkpoint = _latest_checkpoint(run_folder)
    say(f"validating {checkpoint or setup.config.model.path}")
    try:
        (run_folder / "val_only").mkdir(parents=True, exist_ok=True)
        own_folder = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir=run_folder / "val_only")
    except OSError as error:
        raise UserError(f"cannot write to trainer.default_local_dir={run_folder}: {error.strerror}") from None
    values = {
        "trainer.default_local_dir": own_folder,
        "trainer.resume_mode": "resume_path" if checkpoint else "disable",
        "trainer.resume_from_path": checkpoint,
        "trainer.stop_after_step": None,
        "trainer.rollout_data_dir": None,
    }
    if trainer.validation_data_dir and any(Path(trainer.validation_data_dir).expanduser().glob("*.jsonl")):
        values["trainer.validation_data_dir"] = str(Path(trainer.validation_data_dir, Path(own_folder).name))
    return replace(setup, config=with_values(setup.config, values))


def _latest_checkpoint(run_folder: Path) -> str | None:
    checkpoint, skipped = Store(run_folder).latest(verified=True)
    for reason in skipped:
        notice(f"skipped a checkpoint: {reason}")
    if checkpoint is None and any(row["step"] for row in logged_rows(run_folder)):
        raise UserError(
            f"{run_folder} holds a run with no checkpoint to validate. To validate model.path, which may be that "
            "run's final/, set trainer.resume_mode=disable"
        )
    return str(checkpoint.folder) if checkpoint else None
