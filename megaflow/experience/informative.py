"""DAPO's dynamic sampling (Yu et al. 2025): a prompt whose responses all score alike makes way for a new one."""

import math

import torch

from megaflow.algorithms.failures import FAILURE, INFRASTRUCTURE
from megaflow.algorithms.kl import token_scores
from megaflow.batch import Batch
from megaflow.config.schema import Config
from megaflow.errors import RunError
from megaflow.rewards.verdicts import TOKEN_SCORES, Verdict
from megaflow.tracking.console import notice

_DEFAULT_ATTEMPTS = 10
_NAMES_OF_THE_SCORE = "score", "reward", "seq_reward", "seq_final_reward"  # as in verl's recipes
_ADVICE = "raise algorithm.filter_groups.max_num_gen_batches, or see whether the task is too hard or too easy"


class GroupFilter:
    """Judges groups of responses one by one. An attempt is `data.gen_batch_size` of them."""

    def __init__(self, config: Config) -> None:
        keys = config.algorithm.filter_groups
        self.judged = 0  # since the step began
        self.kept = 0
        self.most_attempts = keys.max_num_gen_batches if keys.max_num_gen_batches > 0 else _DEFAULT_ATTEMPTS
        self._metric = keys.metric or "score"
        self._attempt = config.data.gen_batch_size or config.data.train_batch_size
        self._reported: dict[str, None] = {}  # the names of the reward's values

    @property
    def attempts(self) -> int:
        return math.ceil(self.judged / self._attempt)

    @property
    def is_spent(self) -> bool:
        """Say whether so many groups were turned away that the next step has to do with those that are left."""
        return self.judged - self.kept >= self.most_attempts * self._attempt

    def begin_step(self) -> None:
        self.judged = 0
        self.kept = 0

    def keeps(self, scores: Batch) -> bool:
        """Judge one group by its scores. It has none if all its episodes are left out."""
        self.judged += 1
        if not scores:
            return False
        self._reported |= dict.fromkeys(name for verdict in scores["verdict"] for name in verdict)
        if self.judged >= self._attempt:  # the first groups may have only failures
            self._require_metric()
        values = map(self._value, scores["verdict"], scores["score"].tolist())
        is_informative = len(set(values) - {None}) > 1
        self.kept += is_informative
        return is_informative

    def kept_of(self, attempt: Batch) -> list[Batch]:
        """Judge each group of a scored batch, and return those that are kept."""
        groups = attempt.rows_by("group")
        scores = attempt.only("score", "verdict").split(groups)
        kept = [rows for rows, own in zip(groups, scores, strict=True) if self.keeps(own)]
        self._require_metric()
        return attempt.split(kept)

    def report_shortfall(self, step: int, kept: int, wanted: int, attempts: int) -> None:
        if not kept:
            raise RunError(f"step {step}: for each of {self.judged} prompts, all responses scored the same; {_ADVICE}")
        if kept < wanted:
            notice(f"step {step} trains on {kept} prompts, not {wanted}, after {attempts} attempts; {_ADVICE}")

    def _value(self, verdict: Verdict, score: float) -> object:
        """Return what is compared of a response. A failure differs from any score, and one left out has none."""
        if verdict.get(FAILURE) == INFRASTRUCTURE:
            return None
        return verdict.get(FAILURE, score) if self._metric in _NAMES_OF_THE_SCORE else verdict.get(self._metric)

    def _require_metric(self) -> None:
        if self._metric not in (*_NAMES_OF_THE_SCORE, *self._reported):
            raise RunError(
                f"algorithm.filter_groups.metric={self._metric} is not among the reward's values: "
                f"{', '.join(self._reported)}"
            )


def numbered(groups: list[Batch]) -> Batch:
    """Put groups together, each with its place in the list as its `group`."""
    if any(group.get(TOKEN_SCORES) for group in groups):  # a manager may score only some of them by the token
        groups = [
            group.join(token_scores=group["response_mask"].like(token_scores(group))) if group else group
            for group in groups
        ]
    return Batch.concatenate([group.join(group=torch.full((len(group),), at)) for at, group in enumerate(groups)])
