"""Rows without an advantage skip the update, and nothing else changes."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.runs import read_metrics, tiny_run

COMPUTED = "perf/computed_tokens"


def trained(shells, model, folder, keys, is_informative):
    keys = [*keys, "trainer.total_training_steps=2", "actor.optim.weight_decay=0.1"]
    with tiny_run(shells, model, folder, *keys) as run:
        update = run.actor.update

        def with_dull_groups(batch, step):
            advantages = batch["advantages"]
            kept = advantages.spread(is_informative(batch["group"] - batch["group"].min(), step))
            return update(batch.join(advantages=advantages.like(advantages.values * kept)), step)

        run.actor.update = with_dull_groups
        run.setup.flow(run)
    return read_metrics(folder / "run"), load_file(folder / "run/final/model.safetensors")


def every_other_and_then_none(group, step):
    return (group % 2 == 0) & (step == 1)


@pytest.mark.parametrize(
    "keys",
    [
        ["actor.loss_agg_mode=seq-mean-token-mean"],
        pytest.param([], marks=pytest.mark.slow),
        pytest.param(["actor.policy_loss.loss_mode=gspo", "actor.ppo_mini_batch_size=1"], marks=pytest.mark.slow),
        pytest.param(["actor.policy_loss.loss_mode=sapo", "trainer.n_gpus_per_node=2"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_weights_are_those_of_the_whole_update(shells, tiny, tmp_path, keys):
    """In the second step no row has an advantage, and momentum and weight decay still have to move the weights."""
    without = [*keys, "actor.skip_zero_advantages=false"]
    whole_rows, whole = trained(shells, tiny(), tmp_path / "whole", without, every_other_and_then_none)
    rows, weights = trained(shells, tiny(), tmp_path / "skipping", keys, every_other_and_then_none)
    torch.testing.assert_close(weights, whole, rtol=0, atol=1e-6)
    for row, expected in zip(rows, whole_rows, strict=True):
        assert row[COMPUTED] < 0.7 * expected[COMPUTED] or "actor.ppo_mini_batch_size=1" in keys
        assert row["actor/grad_norm"] == pytest.approx(expected["actor/grad_norm"], rel=1e-5)
        assert row["actor/pg_loss"] == pytest.approx(expected["actor/pg_loss"], abs=1e-6)
        assert row["actor/entropy"] == pytest.approx(expected["actor/entropy"], rel=0.05)
        assert 0 < row["training/rollout_logprob_gap"] < 1e-4


def test_with_an_entropy_bonus_every_row_is_trained(shells, tiny, tmp_path):
    rows, _ = trained(shells, tiny(), tmp_path, ["actor.entropy_coeff=0.1"], lambda group, step: group < 0)
    assert all(row[COMPUTED] > 0.8 * row["perf/response_tokens"] for row in rows)
