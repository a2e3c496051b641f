"""Train on saved rollouts, with no sampler started."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

import pyarrow

from megaflow.batch import ROUTES, Batch, Ragged
from megaflow.cluster.role import Metrics
from megaflow.config.schema.roles import REPLAY_SAMPLER
from megaflow.data.batch_files import read_batch
from megaflow.episode import upgraded
from megaflow.errors import UserError
from megaflow.experience.feed import Sampled, Source
from megaflow.experience.rows import RowStream
from megaflow.futures import finished
from megaflow.roles.actor_critic import Actor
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


class SavedRollouts(Source):
    """Each step gets the batch that was saved for the step of its number, with its saved scores."""

    def __init__(self, rows: RowStream, actor: Actor) -> None:
        super().__init__(rows, actor)
        assert self.config.trainer.rollouts_from
        self._folder = Path(self.config.trainer.rollouts_from).expanduser()
        self._calls: Counter[int] = Counter()  # by step

    def sample(self, prompts: Batch, step: int) -> Sampled:
        """Return the saved responses, whatever the prompts."""
        self._calls[step] += 1
        batch = self._read(rollout_file(self._folder, step, self._calls[step]), step)
        if self.config.actor.router_replay.mode != REPLAY_SAMPLER:
            batch = batch.without(ROUTES)
        self.actor.note_sampling(self.actor.version)
        return batch, None

    def _read(self, path: Path, step: int) -> Batch:
        try:
            batch = read_batch(path)
        except FileNotFoundError:
            raise UserError(f"trainer.rollouts_from has no {path.name} for step {step}") from None
        except (OSError, ValueError, TypeError, pyarrow.ArrowException) as error:
            raise UserError(f"cannot read the saved rollouts in {path}: {error}") from None
        for fault in self._faults(batch):
            raise UserError(f"cannot train on the saved rollouts in {path}: {fault}")
        return upgraded(batch.without("status", *COMPUTED_COLUMNS), self.config.rollout.temperature)

    def _faults(self, batch: Batch) -> Iterator[str]:
        """Only the first fault is looked at, so each check may rely on those before it."""
        if missing := [name for name in _NEEDED if name not in batch.columns]:
            yield f"it lacks the column(s) {', '.join(missing)}"
        if not len(batch):
            yield "it has no rows"
        for name in "prompts", *_BY_TOKEN:
            if not isinstance(batch[name], Ragged):
                yield f"its column {name} should hold lists"
        for name in _BY_TOKEN:
            if batch[name].lengths != batch["responses"].lengths:
                yield f"its column {name} should have a value for each token of the response"
        vocab = self.actor.model.spec.vocab
        for ids in batch["prompts"].values, batch["responses"].values:
            if ids.is_floating_point() or ((ids < 0) | (ids >= vocab)).any():
                yield f"it has token ids that are not among the {vocab} of model.path"
