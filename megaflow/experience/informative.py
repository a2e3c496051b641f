"""DAPO's dynamic sampling (Yu et al. 2025): a prompt whose responses all score alike makes way for a new one."""

import math

import torch

from megaflow.algorithms.failures import FAILURE, INFRASTRUCTURE
from megaflow.algorithms.kl import token_scores
from megaflow.batch import Batch
from megaflow.config.schema import Config
from megaflow.errors import RunError
from megaflow.tracking.console import notice

_DEFAULT_ATTEMPTS = 10
_NAMES_OF_THE_SCORE = "score", "reward", "seq_reward", "seq_final_reward"  # as in verl's recipes
_ADVICE = "raise algorithm.filter_groups.max_num_gen_batches, or see whether the task is too hard or too easy"


class InformativeGroups:
    """Collects one step's groups of responses, over as many attempts as that takes."""

    def __init__(self, config: Config, wanted: int) -> None:
        self.attempts = 0
        self._most_attempts = _most_attempts(config)
        self._metric = config.algorithm.filter_groups.metric or "score"
        self._wanted = wanted
        self._seen = 0
        self._kept: list[Batch] = []

    @property
    def needs_more(self) -> bool:
        return len(self._kept) < self._wanted and self.attempts < self._most_attempts

    def add(self, scored: Batch) -> None:
        _require_metric(scored, self._metric)
        values = _values(scored, self._metric)
        groups = scored.rows_by("group")
        self._kept += scored.split([rows for rows in groups if _differ([values[row] for row in rows])])
        self._seen += len(groups)
        self.attempts += 1

    def metrics(self) -> dict[str, float]:
        return {"train/num_gen_batches": self.attempts, "train/informative_ratio": len(self._kept) / self._seen}

    def batch(self, step: int) -> Batch:
        """Return the groups that the step trains on, numbered anew."""
        groups = self._kept[: self._wanted]
        report_shortfall(step, len(groups), self._wanted, self._seen, self.attempts)
        return numbered(groups)


class GroupFilter:
    """Judges groups one by one, for a run that samples ahead. An attempt is then `data.gen_batch_size` of them."""

    def __init__(self, config: Config) -> None:
        self.judged = 0  # since the last step took its batch
        self.kept = 0
        self._metric = config.algorithm.filter_groups.metric or "score"
        self._attempt = config.data.gen_batch_size or config.data.train_batch_size
        self._most_rejected = _most_attempts(config) * self._attempt
        self._has_seen_metric = False

    @property
    def attempts(self) -> int:
        return math.ceil(self.judged / self._attempt)

    @property
    def is_spent(self) -> bool:
        """Say whether so many groups were turned away that the next step has to do with those that are left."""
        return self.judged - self.kept >= self._most_rejected

    def keeps(self, scored: Batch) -> bool:
        values = _values(scored, self._metric) if scored else []
        self.judged += 1
        self._has_seen_metric |= any(value is not None for value in values)
        if scored and not self._has_seen_metric and self.judged >= self._attempt:  # one group may have only failures
            _require_metric(scored, self._metric)
        is_informative = _differ(values)
        if is_informative:
            self.kept += 1
        return is_informative

    def begin_step(self) -> None:
        self.judged = 0
        self.kept = 0


def numbered(groups: list[Batch]) -> Batch:
    """Put groups together, each with its place in the list as its `group`."""
    if any("token_scores" in group for group in groups):  # a manager may score only some of them by the token
        groups = [
            group.join(token_scores=group["response_mask"].like(token_scores(group))) if group else group
            for group in groups
        ]
    return Batch.concatenate([group.join(group=torch.full((len(group),), at)) for at, group in enumerate(groups)])


def report_shortfall(step: int, kept: int, wanted: int, seen: int, attempts: int) -> None:
    if not kept:
        raise RunError(f"step {step}: for each of {seen} prompts, all responses scored the same; {_ADVICE}")
    if kept < wanted:
        notice(f"step {step} trains on {kept} prompts, not {wanted}, after {attempts} attempts; {_ADVICE}")


def _most_attempts(config: Config) -> int:
    attempts = config.algorithm.filter_groups.max_num_gen_batches
    return attempts if attempts > 0 else _DEFAULT_ATTEMPTS


def _differ(values: list[object]) -> bool:
    return len(set(values) - {None}) > 1


def _values(scored: Batch, metric: str) -> list[object]:
    """Return what is compared of each response. A failure differs from any score, and one that is left out has none."""
    verdicts = scored["verdict"]
    if metric in _NAMES_OF_THE_SCORE:
        values = [
            verdict.get(FAILURE, score) for verdict, score in zip(verdicts, scored["score"].tolist(), strict=True)
        ]
    else:
        values = [verdict.get(metric) for verdict in verdicts]
    return [
        None if each.get(FAILURE) == INFRASTRUCTURE else value for each, value in zip(verdicts, values, strict=True)
    ]


def _require_metric(scored: Batch, metric: str) -> None:
    known = dict.fromkeys(name for verdict in scored["verdict"] for name in verdict)
    if metric not in _NAMES_OF_THE_SCORE and metric not in known:
        raise RunError(f"algorithm.filter_groups.metric={metric} is not among the reward's values: {', '.join(known)}")
