"""A reward that mixes a model's score with a rule's. It scores as a `Reward` does."""

from concurrent.futures import Future

import torch

from megaflow.algorithms.failures import ERROR, FAILURE
from megaflow.batch import Batch
from megaflow.config.schema.roles import RewardModelConfig, ScoreConfig
from megaflow.errors import RunError
from megaflow.rewards.scoring import Cohort
from megaflow.rewards.verdicts import Verdict
from megaflow.roles.judge import JudgedReward
from megaflow.roles.reward import Reward
from megaflow.roles.role import when_done
from megaflow.roles.scoring_model import Classifier
from megaflow.tracking.console import notice


class ModelReward:
    """A model, alone or with a rule. The verdict has the parts as `model_score` and `rule_score`."""

    scores_groups = False  # the model may need the devices that are sampling

    def __init__(self, model: Classifier, rule: Reward | JudgedReward | None, config: ScoreConfig) -> None:
        self._model = model
        self._rule = rule
        self._config = config

    def score(self, source: Batch | Future[Batch], phase: str | None = None) -> Future[Batch]:
        by_rule = self._rule.score(source, phase) if self._rule else None
        by_model = self._model.score(source, "testing" if phase == "testing" else self._model.name)
        return when_done(mixed_scores, self._config, source, by_model, by_rule)

    def score_group(self, group: Batch, cohort: Cohort) -> Future[Batch]:
        by_rule = self._rule.score_group(group, cohort) if self._rule else None
        return when_done(mixed_scores, self._config, group, self._model.score(group, self._model.name), by_rule)


def mixed_scores(config: ScoreConfig, batch: Batch, by_model: Batch, by_rule: Batch | None) -> Batch:
    keys = config.reward_model
    truncated_score = config.truncated_score
    scored = by_rule or Batch(score=torch.zeros(len(batch)), text=by_model["text"], verdict=[{}] * len(batch))
    rule_part = (keys.rule_weight or 0) * scored["score"]
    scores = rule_part + keys.weight * by_model["score"]
    if truncated_score is not None:
        scores = torch.where(batch["truncated"], truncated_score, scores)
    parts = zip(scores.tolist(), by_model["score"].tolist(), by_model["lost_its_start"], strict=True)
    verdicts = [
        verdict
        | ({"rule_score": verdict["score"]} if by_rule else {})
        | {"score": score, "model_score": model_score, "model_input_cut": is_cut}
        for verdict, (score, model_score, is_cut) in zip(scored["verdict"], parts, strict=True)
    ]
    if keys.max_token_len_per_gpu == RewardModelConfig.max_token_len_per_gpu:  # the user has not asked for a cut
        _fail_those_cut(verdicts, batch, config.max_error_share)
    if "token_scores" in scored:
        tokens = scored["token_scores"]
        placed = (keys.rule_weight or 0) * tokens.values
        placed[torch.tensor(tokens.lengths).cumsum(0) - 1] += scores - rule_part
        scored = scored.join(token_scores=tokens.like(placed))
    return scored.join(score=scores, verdict=verdicts)


def _fail_those_cut(verdicts: list[Verdict], batch: Batch, most_share: float) -> None:
    """A long response could push its own prompt out of the model's sight, so that score does not count."""
    rows = [row for row, verdict in enumerate(verdicts) if verdict["model_input_cut"]]
    if not rows:
        return
    for row in rows:
        verdicts[row].setdefault(FAILURE, ERROR)
    report = (
        f"{len(rows)} of {len(verdicts)} conversations are too long for the reward model, and count as errors. The "
        f"first was of {batch['origin'][rows[0]]}. Shorten them, or set reward_model.max_token_len_per_gpu to the "
        "length at which they may lose their start"
    )
    if len(rows) > most_share * len(verdicts):
        raise RunError(f"{report}. That is over max_error_share={most_share:g}")
    notice(report)
