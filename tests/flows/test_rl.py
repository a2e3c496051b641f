"""The whole loop through Ray, Megatron and SGLang."""

import json

import pytest

from megaflow.errors import RunError
from megaflow.flows.rl import rl
from tests.flows import ppo_oracle
from tests.flows.support import GAP, OFFLOAD, assert_same_course, assert_same_model
from tests.support import oracle
from tests.support.runs import megatron, on_workers, read_metrics, tiny_run, train, write_rows
from tests.surface.metrics import assert_has_released_metrics


def test_grpo_at_tp2_pp2_with_two_tp2_replicas_equals_one_rank(shells, tiny, tmp_path):
    common = ["rollout.temperature=0.6", f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['9+9=', 'ab'])}"]
    single = train(shells, tiny(), tmp_path / "single", *common)
    layout = [megatron("actor", tp=2, pp=2), "rollout.tensor_model_parallel_size=2"]
    assert_same_course(train(shells, tiny(), tmp_path / "parallel", *common, *layout), single)
    assert_same_model(tmp_path / "parallel/run/final", oracle.load(tmp_path / "single/run/final"))

    assert_has_released_metrics("grpo", single)
    assert [row["step"] for row in single] == [0, 1, 2, 3]
    assert ["val-core/toy/acc/mean@1" in row for row in single] == [True, False, False, True]
    for row in single[1:]:  # one on-policy update needs no pass for the old log-probs, and clips nothing
        assert "timing_s/old_log_prob" not in row
        assert row["actor/pg_clipfrac"] == row["actor/ppo_kl"] == 0 < row["actor/grad_norm"]
    assert sorted(path.name for path in (tmp_path / "single/run/logs").iterdir()) == ["actor-0.log", "rollout-0.log"]
    samples = (tmp_path / "single/run/samples/val_3.jsonl").read_text().splitlines()
    assert [json.loads(line)["input"] for line in samples] == ["9+9=:", "ab:"]


@pytest.fixture
def single_rank_ppo(shells, tiny, tmp_path_factory, cache={}):  # noqa: B006
    """The run's metrics and folder, and what it sampled in each step."""
    if not cache:
        folder, sampled = tmp_path_factory.mktemp("ppo"), []
        with tiny_run(shells, tiny("qwen3"), folder, *ppo_oracle.OVERRIDES) as run:
            score = run.reward.score

            def recording_score(responses):
                batch, scores = responses.result(), score(responses)
                sampled.append(
                    (batch["prompts"].tolist(), batch["responses"].tolist(), scores.result()["score"].tolist())
                )
                return scores

            run.reward.score = recording_score
            rl(run)
        cache.update(metrics=read_metrics(folder / "run"), final=folder / "run/final", sampled=sampled)
    return cache


def test_ppo_equals_plain_pytorch(single_rank_ppo, tiny):
    plain = ppo_oracle.PlainPPO(tiny("qwen3"))
    for row, sampled in zip(single_rank_ppo["metrics"], single_rank_ppo["sampled"], strict=True):
        expected = plain.step(*sampled)
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert_same_model(single_rank_ppo["final"], plain.actor)
    assert_has_released_metrics("ppo", single_rank_ppo["metrics"])
    assert row["actor/pg_clipfrac"] > 0 and row["critic/vf_clipfrac"] > 0, "the test should reach both clips"


@pytest.mark.parametrize(
    "placement",
    [
        pytest.param(
            [
                "trainer.n_gpus_per_node=4",
                megatron("actor", tp=2, pp=2),
                megatron("critic", pp=2),
                megatron("ref", tp=2),
                "rollout={tensor_model_parallel_size:4,free_cache_engine:true}",
                f"actor.megatron={OFFLOAD}",
                f"critic.megatron={OFFLOAD}",
            ],
            id="one pool",
        ),
        pytest.param(
            [
                "placement.pools={actor:4,critic:2,ref:1,rollout:[1,1,1,1]}",
                megatron("actor", pp=2),
                megatron("critic", tp=2),
                megatron("ref"),
                "rollout.tensor_model_parallel_size=2",  # each replica spans two nodes
            ],
            id="separate pools",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ppo_in_three_layouts_equals_one_rank(single_rank_ppo, shells, tiny, tmp_path, placement):
    run = train(shells, tiny("qwen3"), tmp_path, *ppo_oracle.OVERRIDES, *placement)
    assert_same_course(run, single_rank_ppo["metrics"])
    assert_same_model(tmp_path / "run/final", oracle.load(single_rank_ppo["final"]))


@pytest.mark.slow
def test_critic_warmup_holds_the_actor_back(shells, tiny, tmp_path):
    other_model = tiny("qwen3")
    overrides = ["algorithm.adv_estimator=gae", "trainer.critic_warmup=3", f"critic.model.path={other_model}"]
    rows = train(shells, tiny(), tmp_path, *overrides, "critic.optim.lr_warmup_steps=2")
    assert ["actor/grad_norm" in row for row in rows] == [False, False, True]
    assert [row["critic/lr"] for row in rows] == [0, 5e-4, 1e-3]
    assert all(row[GAP] < 1e-4 and row["critic/grad_norm"] > 0 for row in rows)


def test_bfloat16_trains_within_its_gap_limit(shells, tiny, tmp_path):
    rows = train(shells, tiny("qwen2"), tmp_path, "model.dtype=bf16", megatron("actor", tp=2))
    assert all(1e-4 < row[GAP] < 0.05 and row["actor/grad_norm"] > 0 for row in rows)
    assert json.loads((tmp_path / "run/final/config.json").read_text())["dtype"] == "bfloat16"


def ignore_what_arrives(worker):
    """The engine then reports each new version, and keeps its old weights."""
    in_schedulers = worker.engine.in_schedulers
    worker.engine.in_schedulers = lambda method, *rest: method == "load" or in_schedulers(method, *rest)


@pytest.mark.parametrize("updates", ["actor.ppo_epochs=1", "actor.ppo_epochs=2"])
def test_a_sync_that_delivers_nothing_stops_the_run(shells, tiny, tmp_path, updates):
    with pytest.raises(RunError, match=r"step 2: .* differ by(.|\n)*stale weights"):
        with tiny_run(shells, tiny(), tmp_path, updates) as run:
            on_workers(run.rollout, ignore_what_arrives)
            rl(run)
    first, second = read_metrics(tmp_path / "run")
    assert first[GAP] < 1e-4 and second[GAP] > 1e-3
    assert not (tmp_path / "run/final").exists()
