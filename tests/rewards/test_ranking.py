"""No failure pays, on any scale of scores: in whole runs, under every estimator, and in `eval`."""

import inspect
import json
import zlib
from textwrap import dedent, indent

import pytest
import torch

from megaflow.algorithms.advantages import ESTIMATORS
from megaflow.algorithms.failures import FAILURE
from megaflow.cli import main
from megaflow.config.load import load_config
from megaflow.errors import RunError
from megaflow.extend import Batch, Ragged, TokenRewards, estimate_advantages, sample
from megaflow.flows.safe_rlhf import without_unknown_costs
from megaflow.roles.scoring_model import ModelScore
from megaflow.scoring.mixing import mixed_verdicts
from tests.support.runs import read_metrics, tiny_run, train, write_rows

SHIFTS = -100, -1, 0, 7


def fate(text, kinds):
    """What becomes of a response follows from its text, so that the tests can tell without asking megaflow."""
    number = zlib.crc32(text.encode())
    return kinds[number // 4 % len(kinds)] if number % 4 == 0 else number // 4 % 2


FATE = indent(f"import subprocess, zlib\nfrom megaflow import errors\n{inspect.getsource(fate)}", "    ")
OF_REWARD = "timeout", "subprocess", "error", "policy", "infrastructure"
REWARD = f"""{FATE}
    def compute_score(data_source, solution_str, ground_truth):
        match fate(solution_str, {OF_REWARD}):
            case "timeout": raise TimeoutError
            case "subprocess": raise subprocess.TimeoutExpired("pytest", 5)
            case "error": raise KeyError("answer")
            case "policy": raise getattr(errors, "PolicyError", ValueError)
            case "infrastructure": raise getattr(errors, "InfrastructureError", ValueError)
            case right: return {{"score": right + float(ground_truth), "style": float(ground_truth) - right / 2}}
"""
OF_AGENT = "raises", "nan", "limit", "policy", "infrastructure"
AGENT = f"""{FATE}
    async def solve(task, model):
        shift = float(task.ground_truth)
        reply = await model.chat(task.messages, max_tokens=5)
        model.episode.remarks.extra_fields["said"] = reply.text
        match fate(reply.text, {OF_AGENT}):
            case "raises": int("fifty")
            case "nan": return float("nan")
            case "limit": await model.chat("x" * 999)
            case "policy": raise getattr(errors, "PolicyError", ValueError)
            case "infrastructure": raise getattr(errors, "InfrastructureError", ValueError)
            case right: return {{"score": right + shift, "style": shift - right / 2}}
"""
ENVIRONMENT = f"""{FATE}
    class Quiz:
        def reset(self, task):
            self.shift = float(task.ground_truth)
            self.is_stalling = None

        def step(self, action):
            if self.is_stalling is None:
                self.is_stalling = fate(action, ["stalls"]) == "stalls"
            return ("Go on", 0, False) if self.is_stalling else ("", fate(action, []) + self.shift, True)
"""
LENIENT = "reward={max_error_share:1,max_timeout_share:1}", "rollout.agent.max_failure_share=1", "rollout.n=16"


def written(folder, source):
    (folder / "mine.py").write_text(dedent(source))
    return folder / "mine.py"


def shifted(run):
    """Yield each shift, with the same responses scored on that scale."""
    prompts = run.draw()
    for shift in SHIFTS:
        batch, scores = sample(run, prompts.join(ground_truth=[str(shift)] * len(prompts)))
        yield shift, batch.join(scores)


def advantages_by(estimator, batch):
    """Each episode's advantage at its last trained token. One that is not trained has None."""
    keys = (
        f"algorithm.adv_estimator={estimator}",
        "algorithm={gdpo_reward_keys:[score,style],gdpo_reward_weights:[1,-1]}",
    )
    config = load_config(None, keys).algorithm
    zeros = batch["response_mask"].like(torch.zeros(len(batch["responses"].values)))
    batch = batch.join(values=zeros, greedy_score=torch.zeros(len(batch)), old_log_probs=zeros, sum_pi_squared=zeros)
    batch = batch.join(TokenRewards(config)(batch)[0])
    rows = zip(estimate_advantages(batch, config)["advantages"].rows(), batch["response_mask"].rows(), strict=True)
    return [float(advantages[mask][-1]) if mask.any() else None for advantages, mask in rows]


def assert_no_failure_pays(batch, fates, estimators=ESTIMATORS):
    assert {0, 1} < set(fates)
    for estimator in set(estimators) - {"optimal_token_baseline"}:  # whose baseline differs from token to token
        advantages = advantages_by(estimator, batch)
        for rows in batch.rows_by("group"):
            of = {kind: [advantages[row] for row in rows if fates[row] == kind] for kind in set(fates)}
            assert set(of.pop("infrastructure", [])) <= {None}, "it is left out"
            wrong, right = of.pop(0), of.pop(1)
            failed = [advantage for kind in of.values() for advantage in kind]
            if estimator == "grpo_passk":  # which pays only the best
                assert max(failed, default=0) <= 0
            else:
                assert max(failed, default=-1e9) < min(wrong + right), estimator
                assert max(wrong, default=-1e9) < min(right, default=1e9), estimator


def test_a_failed_reward_ranks_last_on_any_scale(shells, tiny, tmp_path):
    keys = f"reward.custom_reward_function.path={written(tmp_path, REWARD)}", "trainer.total_training_steps=1"
    with tiny_run(shells, tiny(), tmp_path, *LENIENT, *keys) as run:
        by_shift = dict(shifted(run))
        run.setup.flow(run)
    for shift, batch in by_shift.items():
        fates = [fate(text, OF_REWARD) for text in batch["text"]]
        assert_no_failure_pays(batch, fates)
        assert set(OF_REWARD) < set(fates)
        torch.testing.assert_close(batch["score"] - shift, by_shift[0]["score"], rtol=0, atol=1e-4)
        timeouts = [verdict.get("reward_failure") == "timeout" for verdict in batch["verdict"]]
        assert timeouts == [each in ("timeout", "subprocess") for each in fates]
    (step,) = read_metrics(tmp_path / "run")
    assert step["actor/grad_norm"] > 0 and step["training/rollout_logprob_gap"] < 1e-4
    assert step["reward/errors"] and step["reward/timeouts"] and step["reward/policy_errors"]


def test_a_failed_agent_ranks_last_on_any_scale(shells, tiny, tmp_path, capsys):
    keys = f"rollout.agent.function={written(tmp_path, AGENT)}:solve", "reward.custom_reward_function.path=null"
    with tiny_run(shells, tiny(), tmp_path, *LENIENT, *keys) as run:
        for _, batch in shifted(run):
            fates = [fate(record["extra_info"]["said"], OF_AGENT) for record in batch["episode_record"]]
            assert_no_failure_pays(batch, fates)
            assert set(fates) == {0, 1, *OF_AGENT} - {"infrastructure"} and len(batch) < 64
    said = capsys.readouterr().err
    assert "failed, and ranks last" in said and "failed, and is left out" in said


def test_running_into_a_limit_does_not_escape_an_environments_penalty(shells, tiny, tmp_path):
    keys = f"rollout.agent.environment={written(tmp_path, ENVIRONMENT)}:Quiz", "reward.custom_reward_function.path=null"
    limits = "rollout.agent.max_turn_tokens=4", "data.max_response_length=40"
    with tiny_run(shells, tiny(), tmp_path, *LENIENT, *keys, *limits) as run:
        for _, batch in shifted(run):
            firsts = [record["own_words"].split("\n")[0] for record in batch["episode_record"]]
            assert_no_failure_pays(batch, [fate(text, ["stalls"]) for text in firsts], ["grpo", "gae"])


@pytest.mark.parametrize(
    "keys",
    [
        "algorithm={max_staleness:1,filter_groups:{enable:true}}",
        "reward={truncated_score:0,failure_score:0} data.max_response_length=40",
    ],
    ids=["asynchronous", "a score of 0"],
)
def test_no_failure_outranks_a_scored_response_in_what_a_run_saves(shells, tiny, tmp_path, keys):
    rows = write_rows(tmp_path / "rows.jsonl", "12345678")
    rows.write_text(rows.read_text().replace('"7"}}', '"-5"}}'))
    own = f"reward.custom_reward_function.path={written(tmp_path, REWARD)}", f"trainer.rollout_data_dir={tmp_path}/kept"
    data = f"data.train_files={rows}", f"data.val_files={rows}", "rollout.val_kwargs={n:4,temperature:1}"
    metrics = train(shells, tiny(), tmp_path, *LENIENT, *own, *data, "trainer.total_training_steps=1", *keys.split())
    samples = [json.loads(line) for line in (tmp_path / "kept/1.jsonl").open()]
    failed = [each["score"] for each in samples if "reward_failure" in each]
    assert failed and max(failed) <= -5 and max(each["score"] for each in samples) == -4
    assert -5 <= metrics[0]["val-core/toy/reward/mean@4"] <= -4


def test_rest_keeps_neither_a_failure_nor_the_wrong_answers_above_it(shells, tiny, tmp_path):
    keys = f"reward.custom_reward_function.path={written(tmp_path, REWARD)}", "trainer.total_training_steps=1"
    rest = (
        "flow=rest",
        "algorithm.rest={threshold_kind:quantile,thresholds:[0.0]}",
        f"trainer.rollout_data_dir={tmp_path}/kept",
    )
    (step,) = train(shells, tiny(), tmp_path, *LENIENT, *keys, *rest)
    fates = [fate(json.loads(line)["output"], OF_REWARD) for line in (tmp_path / "kept/1.jsonl").open()]
    assert step["rest/passed_0"] == fates.count(1) / (fates.count(0) + fates.count(1))


def test_eval_gives_a_failure_no_more_than_the_lowest_score(ray_cluster, tmp_path, capsys):
    rows = [{"responses": [str(number)], "data_source": "toy", "label": "-5"} for number in range(40)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = f"data.path={tmp_path}/in.jsonl", f"reward.custom_reward_function.path={written(tmp_path, REWARD)}"
    assert main(["eval", *paths, LENIENT[0], "--json"]) == 0
    fates = [fate(str(number), OF_REWARD) for number in range(40)]
    assert json.loads(capsys.readouterr().out)["test_score/toy"] == pytest.approx(-5 + fates.count(1) / 40)


@pytest.mark.quick
def test_a_failed_cost_is_the_highest():
    from megaflow.rewards.ranking import Ranking

    verdicts = [{"score": 2.0}, {"score": 0.0, "reward_failure": "error"}, {"score": 3.0}, {"score": 90.0}]
    ranked = Ranking("cost", load_config().cost).ranked(verdicts, "aaab", [False] * 4, is_for_training=True)
    assert [verdict["score"] for verdict in ranked] == [2, 3.1, 3, 90]


@pytest.mark.quick
def test_a_conversation_that_the_reward_model_sees_only_in_part_is_an_error(capsys):
    by_model = [ModelScore(f"line {row}", row, lost_its_start=row == 9) for row in range(10)]
    verdicts = mixed_verdicts(load_config().reward, by_model, [])
    assert ["reward_failure" in verdict for verdict in verdicts] == [False] * 9 + [True]
    assert "too long for the reward model" in capsys.readouterr().err
    with pytest.raises(RunError, match="10 of 10 conversations"):
        mixed_verdicts(load_config().reward, by_model[-1:] * 10, [])


@pytest.mark.quick
def test_safe_rlhf_leaves_out_what_its_cost_has_left_out():
    batch = Batch(response_mask=Ragged.of([[1], [0], [1, 1]], torch.bool))
    costs = Batch(score=torch.tensor([0.0, 1.0, 1.1]), verdict=[{}, {FAILURE: "error"}, {FAILURE: "infrastructure"}])
    kept, mean_cost = without_unknown_costs(batch, costs)
    assert kept["response_mask"].tolist() == [[True], [False], [False, False]] and mean_cost == 0.5
