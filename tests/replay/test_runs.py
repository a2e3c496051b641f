"""Whole runs with routing replay, through Ray."""

import pytest
import torch

from megaflow.algorithms.supervised import likelihood_loss
from megaflow.batch import ROUTES, Ragged
from megaflow.errors import RunError
from megaflow.sampling.messages import Sampling
from tests.agents.support import write
from tests.asynchrony.support import GAP, SEPARATE, Versions, one_epoch, trained_batches
from tests.families.support import rollout
from tests.replay.support import AGENT, R2, R3
from tests.support.routes import free_routes, score_on
from tests.support.runs import megatron, read_metrics, tiny_run, train

DIFFERING = "routing/differing_share"
TWO_UPDATES = "actor.ppo_mini_batch_size=2", "actor.optim.lr=0.01", "trainer.total_training_steps=2"


def rows_of(batch):
    return zip(batch["prompts"].tolist(), batch["responses"].tolist(), batch[ROUTES].rows(), strict=True)


def assert_routes_are_the_routers(batch, model):
    for prompt, response, routes in rows_of(batch):
        assert routes.tolist() == free_routes(model, prompt, response).tolist()


@pytest.mark.parametrize("mode", [R3, R2])
def test_grpo_trains_on_the_routes_of_each_steps_first_weights(shells, tiny, tmp_path, mode):
    with tiny_run(shells, tiny("qwen3_moe"), tmp_path, mode, *TWO_UPDATES) as run:
        versions = Versions(run, tmp_path)
        recorded = trained_batches(run)
        run.setup.flow(run)
        batches = dict(recorded)

        # The weights have moved on, so the old routes now give other log-probs than the routers' own.
        batch = batches[2]
        replayed = run.actor.log_probs(batch).result()["actor_log_probs"].values
        with torch.no_grad():
            newest = versions.model(2)
            forced = torch.cat([score_on(newest, *row[:2], row[2].long())[0] for row in rows_of(batch)])
            free = torch.cat([score_on(newest, *row[:2])[0] for row in rows_of(batch)])
        torch.testing.assert_close(replayed, forced, rtol=0, atol=1e-5)
        assert (forced - free).abs().max() > 0.01

        known = batch.join(old_log_probs=batch["rollout_log_probs"])
        with pytest.raises(RunError, match="a flow has to keep it"):
            run.actor.update(known.without(ROUTES), 3)
        with pytest.raises(RunError, match="a flow has to keep it"):
            run.actor.train(known.without(ROUTES), likelihood_loss, 3)
        with pytest.raises(RunError, match="Were its tokens changed"):
            run.actor.update(known.join(prompts=Ragged.of([[1]] * len(batch))), 3)

    for step, batch in batches.items():
        assert_routes_are_the_routers(batch, versions.model(step - 1))
    for row in read_metrics(tmp_path / "run"):
        assert row[GAP] < 1e-4
        assert 0 < row[DIFFERING] < 0.5, "the first update has the weights that chose, and the second has not"
        assert 1 <= row["routing/load_imbalance/mean"] <= row["routing/load_imbalance/max"]
    assert not [path for path in (tmp_path / "run").rglob("*.jsonl") if ROUTES in path.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [R3, R2])
def test_ppo_with_a_reference_replays_in_the_actor_alone(shells, tiny, tmp_path, mode):
    keys = ["algorithm.adv_estimator=gae", "actor.use_kl_loss=true", f"critic.model.path={tiny()}"]
    keys += ["trainer.n_gpus_per_node=2", megatron("actor", tp=2, ep=2), "rollout.tensor_model_parallel_size=2"]
    keys += ["rollout.expert_parallel_size=2"]
    for row in train(shells, tiny("qwen3_moe"), tmp_path, mode, *TWO_UPDATES, *keys):
        assert row[GAP] < 1e-4 and row[DIFFERING] > 0


@pytest.mark.slow
@pytest.mark.parametrize("ahead", ["algorithm.max_staleness=2", "algorithm.one_step_off_policy=true"])
def test_responses_that_are_sampled_ahead_keep_their_routes_through_a_resume(shells, tiny, tmp_path, capsys, ahead):
    keys = [*one_epoch(tmp_path, 6), ahead, SEPARATE, "actor.optim.lr=0.01"]
    with tiny_run(shells, tiny("qwen3_moe"), tmp_path, *keys, R3, "trainer.stop_after_step=2") as run:
        versions = Versions(run, tmp_path)
        run.setup.flow(run)
    with tiny_run(shells, tiny("qwen3_moe"), tmp_path, *keys, R3, "trainer.stop_after_step=4") as run:
        versions.follow(run)
        batches = trained_batches(run)
        run.setup.flow(run)
    assert "anew" not in capsys.readouterr().err
    assert int(batches[3]["weights_version"].min()) < 2, "they are the checkpoint's"
    for batch in batches.values():
        for row, (prompt, response, routes) in enumerate(rows_of(batch)):
            steps = batch["token_versions"].rows()[row].tolist() if "token_versions" in batch else []
            steps = steps or [int(batch["weights_version"][row])] * len(response)
            by_step = {step: free_routes(versions.model(step), prompt, response) for step in set(steps)}
            steps = [steps[0]] * (len(prompt) - 1) + steps
            assert routes.tolist() == [by_step[step][token].tolist() for token, step in enumerate(steps)]
    rows = read_metrics(tmp_path / "run")
    assert max(row[DIFFERING] for row in rows) > 0
    assert max(row.get(GAP, 0) for row in rows) < 1e-4

    assert DIFFERING not in train(shells, tiny("qwen3_moe"), tmp_path, *keys)[-1]
    assert "anew" in capsys.readouterr().err


@pytest.mark.slow
def test_agents_rows_have_the_routes_of_all_their_turns(shells, tiny, tmp_path):
    agent = write(tmp_path / "agent.py", AGENT)
    template = write(tmp_path / "chat.jinja", "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    keys = [f"rollout.agent.function={agent}:solve", "reward.custom_reward_function.path=null"]
    keys += [f"model.custom_chat_template={template}", "data.max_response_length=50"]
    keys += ["actor.ppo_max_token_len_per_gpu=256", "rollout.max_model_len=100"]
    with tiny_run(shells, tiny("qwen3_moe"), tmp_path, R3, *TWO_UPDATES, *keys) as run:
        versions = Versions(run, tmp_path)
        batches = trained_batches(run)
        run.setup.flow(run)
    for step, batch in batches.items():
        assert_routes_are_the_routers(batch, versions.model(step - 1))
        assert len(batch) > len(batch.rows_by("episode")) and not batch["response_mask"].values.all()
    assert max(row[GAP] for row in read_metrics(tmp_path / "run")) < 1e-4


@pytest.mark.slow
def test_rest_and_supervised_examples_go_with_replay(shells, tiny, tmp_path):
    keys = [R3, "flow=rest", "algorithm.rest.thresholds=[0.1,0.5]", "actor.optim.lr=0.01"]
    with tiny_run(shells, tiny("qwen3_moe"), tmp_path, *keys) as run:
        run.setup.flow(run)
        prompts = run.setup.inputs.train.batch(range(4))
        batch = run.rollout.generate(prompts.repeat(2), Sampling(5), 0).result()
        batch = batch.join(advantages=batch["rollout_log_probs"])
        examples = batch.without(ROUTES).select(range(0, 8, 2))
        metrics = run.actor.update(batch, 4, examples, 0.5).result()
    assert metrics[DIFFERING] == 0 and metrics["actor/ptx_loss"] > 0
    assert all(DIFFERING in row for row in read_metrics(tmp_path / "run"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek_v3", dict(dp=2, ep=2)),
        ("qwen3_moe", dict(tp=2, dp=2, ep=4)),
        ("qwen3_5_moe", dict(tp=2)),
        ("qwen3_next", dict(dp=2)),
        ("glm4_moe", dict()),
        ("glm4_moe_lite", dict()),
        ("gpt_oss", dict()),
        ("mixtral", dict()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_returns_its_routes_while_sampling_ahead(shells, tiny, tmp_path, family, sizes):
    devices = sizes.get("tp", 1) * sizes.get("dp", 1)
    keys = [*one_epoch(tmp_path, 3), "algorithm.max_staleness=1", f"placement.pools={{actor:1,rollout:{devices}}}"]
    with tiny_run(shells, tiny(family), tmp_path, R3, rollout(**sizes), *keys) as run:
        versions = Versions(run, tmp_path)
        batches = trained_batches(run)
        run.setup.flow(run)
    assert_routes_are_the_routers(batches[1], versions.model(0))
    for batch in batches.values():
        versions.check(batch)
