"""Against what verl 0.9.1 computes, in float64, on one ragged batch with holes in its mask."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from megaflow.algorithms.advantages import ESTIMATORS, estimate_advantages
from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.correction import with_current_correction
from megaflow.algorithms.kl import TokenRewards, kl_estimate
from megaflow.algorithms.losses import policy_loss, value_loss
from megaflow.algorithms.surrogates import SURROGATES
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import AlgorithmConfig, CorrectionConfig
from megaflow.config.schema.roles import ActorConfig, CriticConfig

pytestmark = pytest.mark.quick

REFERENCE = json.loads((Path(__file__).parents[1] / "data/reference-values.json").read_text())
INPUTS = REFERENCE["inputs"]


def ragged(matrix, dtype=torch.float32):
    return Ragged.of([row[:length] for row, length in zip(matrix, INPUTS["lengths"], strict=True)], dtype)


MASK = ragged(INPUTS["mask"], torch.bool)
VERDICTS = [{"score": 0.0, "accuracy": a, "format": f} for a, f in zip(*INPUTS["reward_parts"].values(), strict=True)]


def inputs(*names):
    return Batch(response_mask=MASK, **{name: ragged(INPUTS[name]) for name in names})


def with_gradient(name):
    column = ragged(INPUTS[name])
    column.values.requires_grad_()
    return column


def assert_matches(values, matrix):
    torch.testing.assert_close(values * MASK.values, ragged(matrix).values, rtol=0, atol=1e-5)


def describe(case):
    return "-".join([case.get("name", ""), *map(str, case.get("params", {}).values())])


@pytest.mark.parametrize("case", REFERENCE["advantage"], ids=describe)
def test_advantages(case):
    config = AlgorithmConfig(case["name"], **case["params"])
    columns = dict(score=case.get("scores", "scores"), group="groups", greedy_score="greedy_scores")
    batch = (
        inputs("values", "old_log_probs", "sum_pi_squared")
        .join(verdict=VERDICTS)
        .join(**{column: torch.tensor(INPUTS[name]) for column, name in columns.items()})
    )
    result = estimate_advantages(batch.join(TokenRewards(config)(batch)[0]), config)
    for name in {"advantages", "returns"} & set(case):
        assert_matches(result[name].values, case[name])


def test_every_estimator_and_loss_has_a_case():
    assert {case["name"] for case in REFERENCE["advantage"]} == set(ESTIMATORS)
    assert {case["name"] for case in REFERENCE["policy_loss"]} == set(SURROGATES)


@pytest.mark.parametrize("case", REFERENCE["policy_loss"], ids=describe)
def test_policy_loss(case):
    config = ActorConfig(
        **{name: value for name, value in case["params"].items() if name.startswith(("clip_", "tau_"))}
    )
    weights = ["importance_weights"] if case["params"]["use_importance_weights"] else []
    log_probs = with_gradient("log_probs")
    batch = inputs("old_log_probs", "advantages", *weights).join(log_probs=log_probs, entropy=log_probs)
    aggregate = Aggregation.over(MASK, case["params"]["loss_agg_mode"], len(INPUTS["mask"][0]))
    loss = sum(
        policy_loss(part, config, aggregate, SURROGATES[case["name"]])[0]
        for part in batch.split([range(5), [], range(5, 12)])
    )
    loss.backward()
    assert loss.item() == pytest.approx(case["loss"], abs=1e-5)
    assert_matches(log_probs.values.grad, case["grad_log_probs"])


@pytest.mark.parametrize("case", REFERENCE["bypass_mode"], ids=describe)
def test_bypass_mode_with_weights_and_several_rules(case):
    config = CorrectionConfig(bypass_mode=True, **case["params"])
    is_reinforce = config.loss_type == "reinforce"
    surrogate = SURROGATES["gpg" if is_reinforce else "vanilla"]
    loss = partial(policy_loss, config=ActorConfig(), surrogate=surrogate, sampler_is_old_policy=True)
    log_probs = with_gradient("log_probs")
    batch = inputs("advantages").join(log_probs=log_probs, entropy=log_probs)
    batch = batch.join(rollout_log_probs=ragged(INPUTS["old_log_probs"]))
    parts = batch.split([range(5), [], range(5, 12)])
    shares = [with_current_correction(part, Aggregation.over(MASK), loss, config, is_reinforce) for part in parts]
    total = sum(value for value, _ in shares)
    total.backward()
    assert total.item() == pytest.approx(case["loss"], abs=1e-5)
    assert_matches(log_probs.values.grad, case["grad_log_probs"])
    masked = sum(float(metrics.get("rollout_corr/rollout_rs_masked_fraction", 0)) for _, metrics in shares)
    assert masked == pytest.approx(case["masked_fraction"] or 0, abs=1e-6)


@pytest.mark.parametrize("case", REFERENCE["value_loss"], ids=describe)
def test_value_loss(case):
    predictions = with_gradient("new_values")
    aggregate = Aggregation.over(MASK, case["params"]["loss_agg_mode"])
    batch = inputs("values", "returns").join(predictions=predictions)
    loss, _ = value_loss(batch, CriticConfig(**case["params"]), aggregate)
    loss.backward()
    assert loss.item() == pytest.approx(case["loss"], abs=1e-5)
    assert_matches(predictions.values.grad, case["grad_new_values"])


@pytest.mark.parametrize("case", REFERENCE["kl"], ids=describe)
def test_kl(case):
    log_probs = with_gradient("log_probs").values
    kl = kl_estimate(log_probs, ragged(INPUTS["ref_log_probs"]).values, case["name"])
    kl.sum().backward()
    assert_matches(kl.detach(), case["per_token"])
    assert_matches(log_probs.grad, case["grad_of_sum"])
