"""Whole runs that sample ahead, on the real SGLang, Megatron and Ray."""

import json

import pytest
import torch

from megaflow.config.recipe import RECIPES
from megaflow.data.order import EpochOrder
from megaflow.errors import RunError
from megaflow.experience import gap
from megaflow.extend import sample
from tests.asynchrony.support import GAP, SEPARATE, STALENESS, Versions, one_epoch, trained_batches, trained_rows
from tests.flows.support import FUNCTIONS, importance_weights, other_classifier, recorded  # noqa: F401
from tests.support import oracle
from tests.support.runs import megatron, on_workers, read_metrics, tiny_run, train, write_rows

# Responses are long and few run at once, so that some are always in flight.
STAGGERED = ["data.max_response_length=100", "rollout={n:2,max_num_seqs:5,temperature:0.8}", "actor.optim.lr=3e-3"]
AT_TP2 = [megatron("actor", tp=2), "rollout.tensor_model_parallel_size=2", "rollout.free_cache_engine=true"]


@pytest.mark.parametrize(
    "placement",
    [[SEPARATE], ["rollout.free_cache_engine=true"], pytest.param(AT_TP2, marks=pytest.mark.slow)],
    ids=["separate", "shared", "shared at tp2"],
)
def test_each_token_has_the_log_prob_of_the_version_that_it_claims(shells, tiny, tmp_path, capsys, placement):
    keys = [*one_epoch(tmp_path, 12), *STAGGERED, *placement, "algorithm.max_staleness=2"]
    keys += [f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['9+9=', 'ab'])}", "trainer.test_freq=5"]
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        versions = Versions(run, tmp_path)
        batches = trained_batches(run)
        run.setup.flow(run)

    assert max(versions.check(batch) for batch in batches.values()) > 0.01
    assert trained_rows(batches.values()) == list(range(24))
    ages = {step: step - 1 - batch["token_versions"].values for step, batch in batches.items()}
    assert min(age.min() for age in ages.values()) == 0 and max(age.max() for age in ages.values()) == 2
    mixed = {step: [len(row.unique()) > 1 for row in batch["token_versions"].rows()] for step, batch in batches.items()}
    assert any(map(any, mixed.values())), "some sync should have come in mid-response"

    for row in read_metrics(tmp_path / "run")[1:]:
        step = row["step"]
        assert row[STALENESS] == ages[step].max() and row[GAP] < 1e-4
        assert row["training/off_policy/token_staleness/mean"] == pytest.approx(ages[step].float().mean())
        assert row["fully_async/partial/partial_ratio"] == sum(mixed[step]) / 4
        assert row["training/off_policy/evicted_samples"] == 0 == row["training/epoch"]
        assert row["queue/finished_groups"] + row["queue/groups_in_flight"] <= min(6, 24 - 2 * step)
        idle = [share for name, share in row.items() if name.startswith("perf/idle_share/")]
        assert len(idle) == (2 if placement == [SEPARATE] else 1) and all(0 <= share < 1 for share in idle[:1])
    assert "bottleneck" in capsys.readouterr().out

    # Validation is greedy, and went on beside the training's requests.
    tokenizer = run.setup.tokenizer
    for step in 5, 10:
        for line in (tmp_path / f"run/samples/val_{step}.jsonl").read_text().splitlines():
            shown = json.loads(line)
            prompt = torch.tensor([tokenizer.encode(shown["input"])])
            greedy = versions.model(step).generate(prompt, max_new_tokens=100, do_sample=False)[0, prompt.shape[1] :]
            assert shown["output"] == tokenizer.decode(greedy, skip_special_tokens=True)


def test_the_default_loss_is_ppos_against_the_weights_that_sampled(shells, tiny, tmp_path):
    with tiny_run(shells, tiny(), tmp_path, "algorithm.max_staleness=2", "actor.optim.lr=3e-3") as run:
        versions = Versions(run, tmp_path)
        batches = trained_batches(run)
        run.setup.flow(run)

    batch, last = batches[3], read_metrics(tmp_path / "run")[-1]
    model = versions.model(2)
    sequences = zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)
    ratio = (torch.cat([oracle.score(model, *each)[0] for each in sequences]) - batch["rollout_log_probs"].values).exp()
    advantages = batch["advantages"].values
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
    loss = torch.where(advantages < 0, loss.minimum(-3 * advantages), loss).mean()
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    assert last[STALENESS] == 2 and last["actor/pg_clipfrac"] > 0
    assert (last["actor/pg_loss"], last["actor/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)


def test_a_critic_a_reference_and_importance_weights_go_with_it(shells, tiny, tmp_path):
    keys = ["algorithm={max_staleness:1,adv_estimator:gae,use_kl_in_reward:true,rollout_correction:{rollout_is:token}}"]
    with tiny_run(shells, tiny(), tmp_path, *keys, "trainer={total_training_steps:5,critic_warmup:3}") as run:
        versions = Versions(run, tmp_path)
        batches = trained_batches(run)
        optimizations = recorded(run.actor, "_optimize")
        run.setup.flow(run)
    rows = read_metrics(tmp_path / "run")
    assert [row[STALENESS] for row in rows[:3]] == [0, 0, 0], "while only the critic learns, no sample ages"
    assert max(row[STALENESS] for row in rows) == 1 and all(row[GAP] < 1e-4 < row["critic/grad_norm"] for row in rows)
    batch = batches[4]
    versions.check(batch)
    sequences = zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)
    old = torch.cat([oracle.score(versions.model(3), *each)[0] for each in sequences]).detach()
    expected = (old - batch["rollout_log_probs"].values).exp().clamp(max=2)
    torch.testing.assert_close(importance_weights(optimizations[1]), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("scorer", ["function", "model"])
def test_dynamic_sampling_replaces_groups_as_they_finish(shells, tiny, tmp_path, other_classifier, scorer):  # noqa: F811
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    keys = [
        f"data.train_files={RECIPES / 'data/addition/train.jsonl'}",
        f"reward.custom_reward_function={{path:'{tmp_path / 'functions.py'}',name:only_some_prompts_tell}}",
        "algorithm={max_staleness:1,filter_groups:{enable:true}}",
    ]
    if scorer == "model":  # it shares the pool that samples, and so scores only between the spells of sampling
        keys += [f"reward.reward_model={{enable:true,model_path:'{other_classifier}',max_token_len_per_gpu:160}}"]
        keys += ["algorithm.filter_groups.metric=rule_score", "rollout.free_cache_engine=true"]
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        batches = trained_batches(run)
        run.setup.flow(run)
    order = EpochOrder(len(run.setup.inputs.train), 4, seed=0, shuffle=True)
    telling = [row for _ in range(20) for row in order.draw() if int(run.setup.inputs.train[row].ground_truth) % 2]
    assert trained_rows(batches.values()) == sorted(telling[:12])
    rows = read_metrics(tmp_path / "run")
    assert all(row[STALENESS] <= 1 and row[GAP] < 1e-4 for row in rows)
    # Which step turns a group away depends on the order in which they finish.
    assert min(row["train/informative_ratio"] for row in rows) < 1
    assert ("reward/model_score/mean" in rows[0]) == (scorer == "model")


def test_dynamic_sampling_stops_a_run_in_which_no_group_tells(shells, tiny, tmp_path):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    keys = [f"reward.custom_reward_function={{path:'{tmp_path / 'functions.py'}',name:nothing}}"]
    with pytest.raises(RunError, match=r"step 1: for each of \d+ prompts, all responses scored the same"):
        train(shells, tiny(), tmp_path, *keys, "algorithm={max_staleness:1,filter_groups:{enable:true}}")


def test_a_limit_on_failed_rewards_is_of_a_batch_and_not_of_one_group(shells, tiny, tmp_path):
    source = """def compute_score(data_source, solution_str, ground_truth):
        return {"score": len(solution_str) % 2, "acc": 1 / int(ground_truth)}"""
    (tmp_path / "mine.py").write_text(source)
    rows = [{"prompt": f"{number}?", "reward_model": {"ground_truth": str(number % 4)}} for number in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = [f"reward.custom_reward_function.path={tmp_path / 'mine.py'}", "algorithm.max_staleness=1"]
    keys += [f"data={{train_files:'{tmp_path / 'rows.jsonl'}',shuffle:false}}", "trainer.total_training_steps=2"]
    steps = train(shells, tiny(), tmp_path / "within", *keys, "reward.max_error_share=0.25")
    assert sum(step["reward/errors"] for step in steps) == 8
    assert sum(step["reward/acc/mean"] for step in steps) == pytest.approx((0 + 1 + 1 / 2 + 1 / 3) / 2)
    with pytest.raises(RunError, match=r"failed on 4 of 16 responses, over reward.max_error_share=0.2"):
        train(shells, tiny(), tmp_path / "over", *keys, "reward.max_error_share=0.2")


def test_the_guards_hold_in_a_flow_of_ones_own(shells, tiny, tmp_path):
    keys = ["algorithm.max_staleness=1", "trainer.total_training_steps=9", "actor.optim.lr=1e-2"]
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        steps = run.steps()
        prompts = next(steps)
        for changed in prompts.select([0, 1]), prompts.join(ground_truth=["8"] * 4), run.draw():
            with pytest.raises(RunError, match="sampled before the flow sees them"):
                sample(run, changed)
        batch, _ = sample(run, prompts.join(own=prompts["row"] + 100))
        assert torch.equal(batch["own"], batch["row"] + 100)
        with pytest.raises(RunError, match="once a step"):
            sample(run, prompts)

        with pytest.raises(RunError, match="step 3: the engines have stale weights"):  # this flow never syncs
            while True:
                run.actor.update(batch.join(advantages=batch["rollout_log_probs"]), run.step)
                batch, _ = sample(run, next(steps))


@pytest.mark.slow
def test_busy_engines_delay_the_gaps_check_for_only_a_few_steps(shells, tiny, tmp_path, monkeypatch):
    """Under `keep_cache` every step scores tokens anew, and here none has the patience for that."""
    monkeypatch.setattr(gap, "_PATIENCE_S", -1)
    monkeypatch.setattr("megaflow.inference.client.LOOK_EVERY_S", 1e-3)
    keys = SEPARATE, "algorithm.max_staleness=2", "rollout.at_sync=keep_cache"
    rows = train(shells, tiny(), tmp_path, *one_epoch(tmp_path, 8), *STAGGERED, *keys)
    assert [row["step"] for row in rows if GAP in row] == [4, 8] and rows[3][GAP] + rows[7][GAP] < 1e-4


def test_a_resume_with_other_sampling_keys_samples_the_saved_groups_anew(shells, tiny, tmp_path, capsys):
    keys = *one_epoch(tmp_path, 4), SEPARATE, "algorithm.max_staleness=2"
    with tiny_run(shells, tiny(), tmp_path, *keys, "trainer.stop_after_step=1") as run:
        before = trained_batches(run)
        run.setup.flow(run)
    with tiny_run(shells, tiny(), tmp_path, *keys, "rollout={n:2,temperature:0.5}") as run:
        after = trained_batches(run)
        run.setup.flow(run)
    assert "sampled anew" in capsys.readouterr().err
    assert all(len(batch) == 4 and batch["weights_version"].min() >= 1 for batch in after.values())
    assert trained_rows([*before.values(), *after.values()]) == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "algorithm.adv_estimator=remax",
        "flow=rest algorithm.rest.threshold_kind=quantile",
        "flow=safe_rlhf algorithm.adv_estimator=gae "
        "cost.custom_reward_function.path=${reward.custom_reward_function.path}",
        "reward.reward_model.enable=true reward.reward_model.model_path=CLASSIFIER",
        "rollout.at_sync=restart actor.ppo_mini_batch_size=1 actor.use_kl_loss=true",
        "algorithm.slow_groups=drop",
    ],
)
def test_it_goes_with_other_flows_and_keys(shells, tiny, tmp_path, other_classifier, keys):  # noqa: F811
    keys = keys.replace("CLASSIFIER", str(other_classifier)).split()
    rows = train(shells, tiny(), tmp_path, *one_epoch(tmp_path, 8), *STAGGERED, "algorithm.max_staleness=2", *keys)
    assert len(rows) == 8 and 1 <= max(row[STALENESS] for row in rows) <= 2 and all(row[GAP] < 1e-4 for row in rows)
    assert "restart" not in keys[0] or not any(row["fully_async/partial/partial_ratio"] for row in rows)


def lose_the_weights(worker):
    """Each sync then reaches the scheduler's inbox, and goes no further."""
    worker.load = lambda round_: None


@pytest.mark.parametrize("bound", [1, 2], ids=["fresh tokens", "none fresh"])
def test_the_gap_guard_catches_a_sync_that_did_not_arrive(shells, tiny, tmp_path, bound):
    """The engines say that they have the new version. With one request at a time, the second batch is partly of it."""
    keys = [f"algorithm.max_staleness={bound}", "actor.optim.lr=1e-2"]
    keys += ["rollout={n:2,max_num_seqs:1}"] if bound == 1 else []
    with pytest.raises(RunError, match=r"step 2: .* differ by"):
        with tiny_run(shells, tiny(), tmp_path, *keys) as run:
            on_workers(run.rollout, lose_the_weights)
            rescorings = recorded(run.feed._gap, "_scored_by_the_engines")
            run.setup.flow(run)
    assert read_metrics(tmp_path / "run")[0][GAP] < 1e-4
    assert len(rescorings) == (bound == 2)
