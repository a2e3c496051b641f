"""DAPO's dynamic sampling (Yu et al. 2025): a prompt whose responses all score alike makes way for a new one."""

import torch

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
        keys = config.algorithm.filter_groups
        self.attempts = 0
        self._most_attempts = keys.max_num_gen_batches if keys.max_num_gen_batches > 0 else _DEFAULT_ATTEMPTS
        self._metric = keys.metric or "score"
        self._wanted = wanted
        self._seen = 0
        self._kept: list[Batch] = []

    @property
    def needs_more(self) -> bool:
        return len(self._kept) < self._wanted and self.attempts < self._most_attempts

    def add(self, scored: Batch) -> None:
        values = self._values(scored)
        groups = scored.rows_by("group")
        self._kept += scored.split([rows for rows in groups if len({values[row] for row in rows} - {None}) > 1])
        self._seen += len(groups)
        self.attempts += 1

    def metrics(self) -> dict[str, float]:
        return {"train/num_gen_batches": self.attempts, "train/informative_ratio": len(self._kept) / self._seen}

    def batch(self, step: int) -> Batch:
        """Return the groups that the step trains on, numbered anew."""
        groups = self._kept[: self._wanted]
        if not groups:
            raise RunError(f"step {step}: for each of {self._seen} prompts, all responses scored the same; {_ADVICE}")
        if len(groups) < self._wanted:
            shortfall = f"step {step} trains on {len(groups)} prompts, not {self._wanted}"
            notice(f"{shortfall}, after {self.attempts} attempts; {_ADVICE}")
        if any("token_scores" in group for group in groups):  # a manager may score only some attempts by the token
            groups = [group.join(token_scores=group["response_mask"].like(token_scores(group))) for group in groups]
        numbered = [group.join(group=torch.full((len(group),), number)) for number, group in enumerate(groups)]
        return Batch.concatenate(numbered)

    def _values(self, scored: Batch) -> list[object]:
        if self._metric in _NAMES_OF_THE_SCORE:
            return scored["score"].tolist()
        verdicts = scored["verdict"]
        if not any(self._metric in verdict for verdict in verdicts):
            known = ", ".join(dict.fromkeys(name for verdict in verdicts for name in verdict))
            raise RunError(f"algorithm.filter_groups.metric={self._metric} is not among the reward's values: {known}")
        return [verdict.get(self._metric) for verdict in verdicts]
