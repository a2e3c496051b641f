"""The last stage of all scoring in a run: failures get their rank, and those of the infrastructure are left out."""

from concurrent.futures import Future

import torch

from megaflow.algorithms.failures import FAILURE, INFRASTRUCTURE
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.roles import ScoreConfig
from megaflow.experience.episode_rewards import EpisodeReward
from megaflow.rewards.ranking import Ranking
from megaflow.rewards.scoring import Cohort
from megaflow.roles.judge import JudgedReward
from megaflow.roles.mixed_rewards import ModelReward
from megaflow.roles.reward import Reward
from megaflow.roles.role import when_done


class RankedReward:
    """It scores as a `Reward` does. Flows get this, so every flow has the rule for failures."""

    def __init__(
        self, section: str, keys: ScoreConfig, scorer: Reward | JudgedReward | ModelReward | EpisodeReward
    ) -> None:
        self._scorer = scorer
        self._ranking = Ranking(section, keys)
        self.scores_groups = scorer.scores_groups

    def score(self, source: Batch | Future[Batch], phase: str | None = None) -> Future[Batch]:
        return when_done(self.ranked, source, self._scorer.score(source, phase), phase != "testing")

    def score_group(self, group: Batch, cohort: Cohort) -> Future[Batch]:
        """Score one group. It does not show the scale, so the caller has its step's batch `ranked` afterwards."""
        return self._scorer.score_group(group, cohort)

    def ranked(self, batch: Batch, scored: Batch, is_for_training: bool = True) -> Batch:
        """Return the `scored` columns with the final scores, and with a new `response_mask` if a row is left out."""
        sources = batch["data_source"] if "data_source" in batch else [""] * len(batch)
        are_cut_off = batch["truncated"].tolist() if "truncated" in batch else [False] * len(batch)
        verdicts = self._ranking.ranked(scored["verdict"], sources, are_cut_off, is_for_training)
        scores = torch.tensor([verdict["score"] for verdict in verdicts], dtype=torch.float32)
        ranked = scored.join(score=scores, verdict=verdicts)
        if "token_scores" in scored:
            ranked = ranked.join(token_scores=_with_last_changed(scored["token_scores"], scores - scored["score"]))
        is_kept = torch.tensor([verdict.get(FAILURE) != INFRASTRUCTURE for verdict in verdicts], dtype=torch.bool)
        if is_kept.all() or "response_mask" not in batch:
            return ranked
        mask: Ragged = batch["response_mask"]
        return ranked.join(response_mask=mask.like(mask.values & mask.spread(is_kept)))


def _with_last_changed(rows: Ragged, changes: torch.Tensor) -> Ragged:
    return rows.like(rows.values.index_add(0, torch.tensor(rows.lengths).cumsum(0) - 1, changes))
