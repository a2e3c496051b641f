"""Mix a reward model's scores with a rule's, for training and for `megaflow eval`."""

from collections.abc import Sequence

from megaflow.algorithms.failures import ERROR, FAILURE
from megaflow.config.schema.roles import RewardModelConfig, ScoreConfig
from megaflow.errors import RunError
from megaflow.rewards.verdicts import TOKEN_SCORES, Verdict
from megaflow.roles.scoring_model import ModelScore
from megaflow.tracking.console import notice


def mixed_verdicts(config: ScoreConfig, by_model: Sequence[ModelScore], by_rule: Sequence[Verdict]) -> list[Verdict]:
    """Return the weighted sums. Each verdict has the parts as `model_score` and, if there is a rule, `rule_score`."""
    keys = config.reward_model
    rule_weight = keys.rule_weight or 0
    verdicts = [verdict | {"rule_score": verdict["score"]} for verdict in by_rule] or [{} for _ in by_model]
    for verdict, of_model in zip(verdicts, by_model, strict=True):
        verdict["score"] = rule_weight * verdict.get("score", 0) + keys.weight * of_model.score
        verdict.update(model_score=of_model.score, model_input_cut=of_model.lost_its_start)
        if TOKEN_SCORES in verdict:
            verdict[TOKEN_SCORES] = [rule_weight * score for score in verdict[TOKEN_SCORES]]
    cut = [row for row, of_model in enumerate(by_model) if of_model.lost_its_start]
    if not cut or keys.max_token_len_per_gpu != RewardModelConfig.max_token_len_per_gpu:  # the user asked for the cut
        return verdicts

    # A long response could push its own prompt out of the model's sight, so that score does not count.
    for row in cut:
        verdicts[row].setdefault(FAILURE, ERROR)
    report = (
        f"{len(cut)} of {len(verdicts)} conversations are too long for the reward model, and count as errors. The "
        f"first was of {by_model[cut[0]].origin}. Shorten them, or set reward_model.max_token_len_per_gpu to the "
        "length at which they may lose their start"
    )
    if len(cut) > config.max_error_share * len(verdicts):
        raise RunError(f"{report}. That is over max_error_share={config.max_error_share:g}")
    notice(report)
    return verdicts
