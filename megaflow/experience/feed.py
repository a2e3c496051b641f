"""The feed: it gives each step its prompts and their scored responses, and checks the sampler against the trainer.

The responses come from one of three sources:

- `batches.WholeBatches` samples a step's batch when the flow asks for it, or one step ahead.
- `streaming.GroupStream` keeps groups in flight across steps, under `algorithm.max_staleness`.
- `saved.SavedRollouts` reads them from files, under `trainer.rollouts_from`.
"""

from concurrent.futures import Future
from pathlib import Path

from megaflow.batch import Batch
from megaflow.checkpoint.carried import load_carried
from megaflow.cluster.role import Metrics
from megaflow.config.schema import Config
from megaflow.episode import upgraded
from megaflow.experience.gap import GapCheck
from megaflow.experience.rows import RowStream
from megaflow.futures import finished
from megaflow.roles.actor_critic import Actor
from megaflow.roles.rollout import Rollout
from megaflow.sampling.messages import Sampling

type Sampled = tuple[Batch, Future[Batch] | None]  # responses, and their scores unless those are among the columns


class Source:
    """Where a feed's responses come from."""

    def __init__(self, rows: RowStream, actor: Actor) -> None:
        self.config = actor.config
        self.rows = rows
        self.actor = actor
        self.metrics: Metrics = {}  # of the present step

    def prompts_for(self, step: int) -> Batch:
        return self.rows.draw()

    def sample(self, prompts: Batch, step: int) -> Sampled:
        """Return the responses to a step's prompts, and tell the actor which of its versions has sampled them."""
        raise NotImplementedError

    def sample_ahead(self, step: int) -> None:
        """Begin to sample for a later step, if this source does so when asked."""

    def end_step(self) -> None:
        """Add the metrics that cover the whole step."""

    def carried(self) -> Batch | None:
        """Return the responses that were sampled ahead, which a checkpoint has to keep."""
        return None

    def restore(self, carried: Batch, step: int) -> None:
        """Take the responses that the checkpoint of this step has kept."""

    def close(self) -> None:
        """Give up what is in flight."""


class Feed:
    def __init__(self, source: Source, rollout: Rollout | None) -> None:
        self.source = source
        self._gap = GapCheck(source.actor, rollout)
        self._gaps: list[Future[Metrics]] = []

    def sample(self, prompts: Batch, step: int) -> Sampled:
        batch, scores = self.source.sample(prompts, step)
        self._gaps.append(self._gap.measure(batch))
        self.source.sample_ahead(step + 1)  # only now, or the check would wait for those responses
        return batch, scores

    def take_reports(self) -> list[Future[Metrics]]:
        """End a step, and hand over its metrics. Some may still be on their way."""
        self.source.end_step()
        reports = [*self._gaps, finished(self.source.metrics)]
        self._gaps = []
        self.source.metrics = {}
        return reports

    def restore(self, checkpoint: Path, step: int) -> None:
        if carried := load_carried(checkpoint):
            self.source.restore(upgraded(carried, self.source.config.rollout.temperature), step)


def training_sampling(config: Config) -> Sampling:
    keys = config.rollout
    return Sampling(config.data.max_response_length, keys.temperature, keys.top_p, keys.top_k)
