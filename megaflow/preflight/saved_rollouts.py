"""What changes in a run that trains on saved rollouts, and what it cannot go with."""

from pathlib import Path
from typing import Any

from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.preflight.flow import Flow
from megaflow.tracking.rollouts import rollout_file, saved_steps

_KEY = "trainer.rollouts_from"


def for_saved_rollouts(config: Config, flow: Flow) -> tuple[Config, list[str]]:
    """Turn off what needs a sampler, so that the first run's command still works. Return the config, and notes."""
    trainer = config.trainer
    if not trainer.rollouts_from:
        return config, []
    if not flow.samples(config):
        raise UserError(f"{_KEY} takes the place of sampling, and flow={config.flow} samples nothing")
    if trainer.val_only:
        raise UserError(f"trainer.val_only needs a sampler, and {_KEY} starts none")
    if last_saved_step(config) is None:
        folder = _folder(config)
        raise UserError(f"{_KEY}={folder} has no file such as 1.parquet; give a run's trainer.rollout_data_dir")
    values: dict[str, Any] = {}
    notes = [f"{_KEY} is set, so nothing is sampled, and each step gets its saved responses and scores"]
    if config.data.val_files:
        values |= {"data.val_files": None, "trainer.best_metric": None, "trainer.test_freq": -1}
        notes.append("validation needs a sampler, so this run has none")
    if trainer.rollout_data_dir and saved_steps(Path(trainer.rollout_data_dir).expanduser()):
        values["trainer.rollout_data_dir"] = None
        notes.append("trainer.rollout_data_dir holds a run's rollouts already, so nothing is written to it")
    return with_values(config, values), notes


def last_saved_step(config: Config) -> int | None:
    """Return the step after which there is nothing more to train on, or None in a run that samples."""
    return max(saved_steps(_folder(config)), default=None) if config.trainer.rollouts_from else None


def require_saved_steps(config: Config, first: int) -> None:
    """Refuse to start unless each step from the `first` on has its file."""
    trainer = config.trainer
    assert trainer.total_training_steps
    last = min(trainer.total_training_steps, trainer.stop_after_step or trainer.total_training_steps)
    folder = _folder(config)
    for step in range(first, last + 1):
        if not rollout_file(folder, step).exists():
            raise UserError(
                f"{_KEY}={folder} has no {rollout_file(folder, step).name} for step {step}. To start at a later "
                "step, resume a checkpoint of the run that saved them, with trainer.resume_from_path and its mode"
            )


def _folder(config: Config) -> Path:
    assert config.trainer.rollouts_from
    return Path(config.trainer.rollouts_from).expanduser()
