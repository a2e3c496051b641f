"""`megaflow.train`: what the command `megaflow train` does, as a function."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megaflow.config.keys import with_values
from megaflow.config.load import Overrides, read_settings
from megaflow.config.schema import Config
from megaflow.config.schema.reward import GIVEN_FUNCTION
from megaflow.config.secrets import hiding_secrets, without_secrets
from megaflow.data.given_rows import save_rows
from megaflow.errors import UserError
from megaflow.preflight.setup import Setup, prepare
from megaflow.rewards.load import GivenFunction
from megaflow.run import launch
from megaflow.run.signals import stop_requests
from megaflow.tracking.folder import logged_rows

_KEY_OF_ARGUMENT = {"data": "data.train_files", "val_data": "data.val_files"}
_REWARD_KEYS = "reward.scorer", "reward.custom_reward_function.path", "reward.custom_reward_function.name"


@dataclass(frozen=True)
class TrainResult:
    folder: Path  # the run folder
    final: Path  # the trained model, in Hugging Face format. It exists once the last step is done
    metrics: list[dict[str, Any]] = field(repr=False)  # a dict for each step. Step 0 is the validation before training


def train(
    recipe: str | os.PathLike[str] | None = None,
    config: Overrides = (),
    *,
    reward: Callable[..., Any] | None = None,
    data: Any = None,
    val_data: Any = None,
) -> TrainResult:
    """Train a model, and return the run's folder, model and metrics. See `docs/python.md`.

    Args:
        recipe: The name of a shipped recipe, or a YAML file.
        config: Keys that override the recipe's, such as `{"trainer.total_training_steps": 2}`.
        reward: A function of `data_source`, `solution_str`, `ground_truth` and optionally `extra_info`, in the place
            of the recipe's reward.
        data: The training rows, as a list of dicts, a `datasets.Dataset` or a path.
        val_data: The validation rows, in the same forms.

    Raises:
        UserError: The config, the data or the reward has a mistake.
        RunError: The run had to stop.
    """
    with hiding_secrets(), _keeping_random_state(), stop_requests() as stop:
        try:
            setup = _prepare(recipe, config, reward, {"data": data, "val_data": val_data})
            outcome = launch.train(setup, stop)
        except UserError as error:
            raise UserError(*without_secrets(error.faults)) from None
    if outcome.is_cut_short:
        stop.pass_on()
    return TrainResult(outcome.folder, outcome.folder / "final", logged_rows(outcome.folder))


def _prepare(recipe: Any, overrides: Overrides, reward: Any, rows: dict[str, Any]) -> Setup:
    loaded = read_settings(recipe, overrides)
    config = loaded.config
    rows = {argument: value for argument, value in rows.items() if value is not None}
    replaced = {_KEY_OF_ARGUMENT[argument]: argument for argument in rows}
    function = None
    if reward is not None:
        function = GivenFunction(reward)
        replaced |= dict.fromkeys(_REWARD_KEYS, "reward")
        config = with_values(config, dict(zip(_REWARD_KEYS, (None, GIVEN_FUNCTION, function.name), strict=True)))
    for key in sorted(replaced.keys() & loaded.overridden):
        raise UserError(f"give either {replaced[key]}= or the key {key}, not both")
    with _saved(rows, config) as files:
        return prepare(with_values(config, files), loaded.faults, loaded.translation.notes(), function)


@contextmanager
def _saved(rows: dict[str, Any], config: Config) -> Iterator[dict[str, str]]:
    """Save rows in the run folder, and yield their files by key. If the run is refused, nothing new is left there."""
    folder = Path(config.trainer.default_local_dir).expanduser().absolute() / "data"
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    earlier_files = set(folder.glob("*"))
    files = {}
    try:
        for argument, value in rows.items():
            is_path = isinstance(value, str | os.PathLike)
            files[_KEY_OF_ARGUMENT[argument]] = str(value if is_path else save_rows(value, argument, folder))
        yield files
    except UserError:
        for path in set(folder.glob("*")) - earlier_files:
            path.unlink()
        with suppress(OSError):
            for path in new_folders:
                path.rmdir()
        raise


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """The driver seeds these at each step, and here it is the caller's own process."""
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
