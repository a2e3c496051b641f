"""The feed of a run that trains on saved rollouts. It also takes the place of the rollout, which is not started."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

import pyarrow

from megaflow.batch import Batch, Ragged
from megaflow.config.schema.roles import REPLAY_SAMPLER
from megaflow.data.batch_files import read_batch
from megaflow.data.routes import ROUTES
from megaflow.errors import UserError
from megaflow.roles.actor_critic import Actor
from megaflow.roles.role import Metrics, finished
from megaflow.tracking.rollouts import COMPUTED_COLUMNS, rollout_file

_BY_TOKEN = "responses", "response_mask", "rollout_log_probs"
_NEEDED = *_BY_TOKEN, "prompts", "group", "weights_version", "truncated", "score", "verdict"


class NoSampler:
    """What `run.rollout` is in such a run, so that a flow needs no change."""

    is_up_to_date = True

    def load_weights(self, source: Actor) -> Future[Metrics]:
        return finished({})

    def generate(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UserError("trainer.rollouts_from starts no sampler, but this flow samples more than was saved")


class SavedFeed:
    """Each step gets the batch that was saved for the step of its number, with its saved scores."""

    def __init__(self, actor: Actor) -> None:
        assert actor.config.trainer.rollouts_from
        self._folder = Path(actor.config.trainer.rollouts_from).expanduser()
        self._actor = actor
        self._calls: Counter[int] = Counter()  # by step

    def sample(self, prompts: Batch, step: int) -> tuple[Batch, None]:
        """Return the saved responses, whatever the prompts. Those of the present weights have their gap measured."""
        actor = self._actor
        self._calls[step] += 1
        batch = self._read(rollout_file(self._folder, step, self._calls[step]), step)
        if actor.config.actor.router_replay.mode != REPLAY_SAMPLER:
            batch = batch.without(ROUTES)
        actor.note_sampling(actor.version)
        is_fresh = batch["weights_version"] >= actor.update_steps[-1]
        if is_fresh.any():
            actor.expect_log_probs(batch if is_fresh.all() else batch.where(is_fresh))
        return batch, None

    def take_reports(self) -> list[Future[Metrics]]:
        return []

    def carried(self) -> None:
        """Nothing is sampled ahead."""

    def restore(self, checkpoint: Path, step: int) -> None:
        """What the checkpoint had sampled ahead is among the saved rollouts, under the step that trained on it."""

    def close(self) -> None:
        """Nothing runs in the background."""

    def _read(self, path: Path, step: int) -> Batch:
        try:
            batch = read_batch(path)
        except FileNotFoundError:
            raise UserError(f"trainer.rollouts_from has no {path.name} for step {step}") from None
        except (OSError, ValueError, TypeError, pyarrow.ArrowException) as error:
            raise UserError(f"cannot read the saved rollouts in {path}: {error}") from None
        for fault in self._faults(batch):
            raise UserError(f"cannot train on the saved rollouts in {path}: {fault}")
        return batch.without("status", *COMPUTED_COLUMNS)

    def _faults(self, batch: Batch) -> Iterator[str]:
        """Only the first fault is looked at, so each check may rely on those before it."""
        if missing := [name for name in _NEEDED if name not in batch]:
            yield f"it lacks the column(s) {', '.join(missing)}"
        if not len(batch):
            yield "it has no rows"
        for name in "prompts", *_BY_TOKEN:
            if not isinstance(batch[name], Ragged):
                yield f"its column {name} should hold lists"
        for name in _BY_TOKEN:
            if batch[name].lengths != batch["responses"].lengths:
                yield f"its column {name} should have a value for each token of the response"
        vocab = self._actor.model.spec.vocab
        for ids in batch["prompts"].values, batch["responses"].values:
            if ids.is_floating_point() or ((ids < 0) | (ids >= vocab)).any():
                yield f"it has token ids that are not among the {vocab} of model.path"
