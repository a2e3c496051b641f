"""The flows and options that learn from their own responses, on tiny models, where the reward is for capitals."""

import json
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers

from megaflow.config.recipe import RECIPES
from megaflow.errors import RunError
from tests.flows.support import (
    FUNCTIONS,
    importance_weights,
    other_classifier,  # noqa: F401
    recorded,
)
from tests.support import oracle
from tests.support.models import tiny_tokenizer
from tests.support.runs import megatron, opened, read_metrics, recipe_setup, tiny_run, train, train_recipe
from tests.surface.metrics import assert_has_released_metrics

GAP, SCORE = "training/rollout_logprob_gap", "critic/score/mean"


def task(folder, reward="capitals"):
    """Turns a recipe for sums into one for capitals."""
    (folder / "functions.py").write_text(FUNCTIONS)
    return [
        "reward={scorer:null,truncated_score:null}",
        f"reward.custom_reward_function={{path:'{folder / 'functions.py'}',name:{reward}}}",
        "data={max_response_length:4,val_files:null}",
        "actor.optim={lr:1e-2,eps:1e-5}",
        "critic.optim.lr=1e-2",
    ]


def first_and_last(rows, name):
    return rows[0][name], fmean(row[name] for row in rows[-3:])


def test_remax_learns_against_the_greedy_response(shells, tiny, tmp_path):
    with opened(
        shells, recipe_setup("remax", tiny(), tmp_path, *task(tmp_path), "actor.policy_loss.loss_mode=gspo")
    ) as run:
        updates = recorded(run.actor, "update")
        run.setup.flow(run)
    first, last = first_and_last(read_metrics(tmp_path / "run"), SCORE)
    assert last > first + 0.3

    batch, model = updates[0][0], oracle.load(tiny())
    for prompt, baseline in list(zip(batch["prompts"].tolist(), batch["greedy_score"], strict=True))[::8]:
        greedy = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
        assert baseline == sum(map(str.isupper, tiny_tokenizer().decode(greedy, skip_special_tokens=True))) / 4


def test_rest_learns_from_what_passes(shells, tiny, tmp_path):
    keys = ["algorithm.rest={thresholds:[0.5,0.9],threshold_kind:quantile}", "rollout.temperature=0.8"]
    with opened(shells, recipe_setup("rest", tiny(), tmp_path, *task(tmp_path), *keys)) as run:
        rounds = recorded(run.actor, "train")
        run.setup.flow(run)
    rows = read_metrics(tmp_path / "run")
    first, last = first_and_last(rows, SCORE)
    assert last > first + 0.3 and all(row[GAP] < 1e-4 for row in rows)
    assert_has_released_metrics("rest", rows)
    assert rows[0]["rest/threshold_0"] < rows[0]["rest/threshold_1"]
    for index in 0, 1:
        texts = tiny_tokenizer().batch_decode(rounds[index][0]["responses"].tolist(), skip_special_tokens=True)
        assert min(sum(map(str.isupper, text)) / 4 for text in texts) >= rows[0][f"rest/threshold_{index}"]
        assert len(texts) == 32 * rows[0][f"rest/passed_{index}"]


def test_rest_by_quantile_leaves_out_the_ties_at_the_lowest_score(shells, tiny, tmp_path):
    keys = ["algorithm.rest={thresholds:[0.5],threshold_kind:quantile}", "trainer.total_training_steps=2"]
    rows = train_recipe(
        shells, "rest", tiny(), tmp_path, *task(tmp_path, "rarely"), *keys, "rollout.deterministic=true"
    )
    assert rows[0]["rest/threshold_0"] == 0 < rows[0][SCORE] == rows[0]["rest/passed_0"]


@pytest.mark.slow
def test_safe_rlhf_keeps_under_a_limit_that_plain_ppo_passes(shells, tiny, tmp_path):
    limit, common = 0.05, [*task(tmp_path), "trainer.total_training_steps=14"]
    (tmp_path / "metric.py").write_text(
        "def cost(batch):\n"
        "    return {'cost': sum('A' <= c <= 'M' for text in batch['text'] for c in text) / 4 / len(batch)}"
    )
    common.append(f"algorithm.metrics=['{tmp_path / 'metric.py'}:cost']")
    plain = train_recipe(shells, "quickstart_ppo", tiny(), tmp_path / "plain", *common)
    keys = [
        f"cost.custom_reward_function={{path:'{tmp_path / 'functions.py'}',name:early_capitals}}",
        f"algorithm.safe_rlhf={{cost_limit:{limit},lambda_init:1.5,lambda_lr:0.5}}",
        f"data.val_files={RECIPES / 'data/addition/test.jsonl'}",
        "trainer.val_before_train=false",
    ]
    train_recipe(shells, "safe_rlhf", tiny(), tmp_path, *common, *keys, "trainer.stop_after_step=7")
    safe = train_recipe(shells, "safe_rlhf", tiny(), tmp_path, *common, *keys)

    assert [row["cost"] for row in safe] == pytest.approx([row["cost/score/mean"] for row in safe])
    assert first_and_last(safe, "cost")[1] < limit < min(safe[0]["cost"], first_and_last(plain, "cost")[1])
    assert first_and_last(safe, SCORE)[1] > safe[0][SCORE] + 0.2
    assert safe[-1]["val-aux/addition/cost/mean@1"] < limit and safe[-1]["cost_critic/grad_norm"] > 0
    multiplier = 1.5
    for row in safe:  # also across the resume
        multiplier *= torch.e ** (0.5 * multiplier * (row["cost"] - limit))
        assert row["safe_rlhf/lambda"] == pytest.approx(multiplier)


def test_the_supervised_term_joins_the_policy_gradient_at_no_temperature(shells, tiny, tmp_path):
    (examples := tmp_path / "examples.jsonl").write_text(f"{json.dumps({'prompt': 'Q', 'completion': 'XY'})}\n" * 4)
    keys = [
        f"algorithm.safe_rlhf={{ptx_coeff:0.5,ptx_files:'{examples}'}}",
        "rollout.temperature=0.6",
        "trainer.total_training_steps=1",
        megatron("actor", tp=2),
    ]
    with opened(shells, recipe_setup("safe_rlhf", tiny(), tmp_path, *task(tmp_path), *keys)) as run:
        updates = recorded(run.actor, "update")
        run.setup.flow(run)
    batch, model, (row,) = updates[0][0], oracle.load(tiny()), read_metrics(tmp_path / "run")
    sequences = zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)
    log_probs = torch.cat([oracle.score(model, *sequence, 0.6)[0] for sequence in sequences])
    ids = tiny_tokenizer()("QXY</s>").input_ids
    supervised = -oracle.score(model, ids[:2], ids[2:])[0].mean()
    (-(batch["advantages"].values * log_probs).mean() + 0.5 * supervised).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert (row["actor/ptx_loss"], row["actor/grad_norm"]) == pytest.approx((supervised.item(), norm.item()), rel=1e-4)
    assert row[GAP] < 1e-4
    assert_has_released_metrics("safe_rlhf", [row])


def test_dynamic_sampling_trains_only_on_prompts_that_tell_and_gives_up(shells, tiny, tmp_path):
    keys = [
        "algorithm.filter_groups={enable:true,max_num_gen_batches:6}",
        "algorithm.rollout_correction={rollout_is:token,rollout_rs:seq_mean_k1,rollout_rs_threshold:1.1}",
        "actor.ppo_mini_batch_size=2",
        "trainer.total_training_steps=2",
    ]
    with opened(
        shells, recipe_setup("quickstart", tiny(), tmp_path, *task(tmp_path, "only_some_prompts_tell"), *keys)
    ) as run:
        updates = recorded(run.actor, "update")
        optimizations = recorded(run.actor, "_optimize")
        run.setup.flow(run)
    for (batch, _), optimization in zip(updates, optimizations, strict=True):
        assert batch["group"].tolist() == [group for group in range(4) for _ in range(8)]
        assert all(int(truth) % 2 for truth in batch["ground_truth"])
        torch.testing.assert_close(
            importance_weights(optimization), torch.ones(len(batch["responses"].values)), rtol=0, atol=1e-4
        )
    assert not set(updates[0][0]["row"].tolist()) & set(updates[1][0]["row"].tolist())
    rows = read_metrics(tmp_path / "run")
    assert_has_released_metrics("dynamic sampling", rows)
    assert (
        max(row["train/num_gen_batches"] for row in rows) > 1
        and rows[0]["rollout_corr/rollout_rs_masked_fraction"] == 0
    )

    with pytest.raises(RunError, match="for each of 24 prompts, all responses scored the same"):
        train_recipe(shells, "quickstart", tiny(), tmp_path / "hopeless", *task(tmp_path, "nothing"), *keys)


def test_bypass_mode_saves_a_pass_and_changes_nothing_on_policy(shells, tiny, tmp_path):
    plain = train(shells, tiny(), tmp_path / "plain", "actor.ppo_mini_batch_size=2")
    bypass = train(
        shells, tiny(), tmp_path, "actor.ppo_mini_batch_size=2", "algorithm.rollout_correction.bypass_mode=true"
    )
    for row, expected in zip(bypass, plain, strict=True):
        assert "timing_s/old_log_prob" in set(expected) - set(row) and 0 < row[GAP] < 1e-4
        assert row["actor/ppo_kl"] == pytest.approx(expected["actor/ppo_kl"], abs=1e-4) != 0


@pytest.mark.parametrize("rule", [0.5, pytest.param(0, marks=pytest.mark.slow)], ids=["mixed", "alone"])
def test_a_classifier_scores_as_in_transformers(shells, tiny, tmp_path, other_classifier, rule):  # noqa: F811
    keys = [
        f"reward.reward_model={{enable:true,model_path:'{other_classifier}',weight:2,max_token_len_per_gpu:80}}",
        "reward.reward_model.rule_weight=0.5" if rule else "reward.custom_reward_function.path=null",
        megatron("reward.reward_model", tp=2 if rule else 1),
        f"data.val_files={RECIPES / 'data/addition/test.jsonl'}",
        "trainer={total_training_steps:1,val_before_train:false}",
    ]
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        updates = recorded(run.actor, "update")
        run.setup.flow(run)
    batch, (row,) = updates[0][0], read_metrics(tmp_path / "run")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(other_classifier)
    tokenizer = transformers.AutoTokenizer.from_pretrained(other_classifier)
    expected = []
    for prompt, text in zip(batch["raw_prompt"], batch["text"], strict=True):
        inputs = tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": text}], return_tensors="pt")
        expected.append(2 * model(**inputs).logits.item() + rule * sum(map(str.isupper, text)) / 4)
    assert batch["score"].tolist() == pytest.approx(expected, abs=1e-4) and len(set(expected)) > 8
    assert ("reward/rule_score/mean" in row) == bool(rule) and "val-aux/addition/model_score/mean@1" in row


def test_the_worked_example_distils(shells, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    keys = [
        f"custom.teacher={tiny('qwen3')}",
        "placement.pools={actor:1,repetition:2}",
        "trainer.total_training_steps=10",
    ]
    rows = train_recipe(shells, "examples/extending/distil.yaml", tiny(), tmp_path, *task(tmp_path, "nothing"), *keys)
    first, last = first_and_last(rows, "distil/kl")
    assert last < first / 2 and "actor/pg_clipfrac" not in rows[0]
    assert [row[SCORE] for row in rows] == pytest.approx([-0.1 * row["distil/repetition"] for row in rows], abs=1e-6)
    assert rows[0]["distil/repetition"] > 0
