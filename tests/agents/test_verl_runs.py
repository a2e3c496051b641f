"""Whole runs of verl's loops on the real SGLang, Megatron and Ray."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megaflow.extend import sample
from tests.agents.support import (
    DONE,
    END,
    GAP,
    NO_REWARD,
    ROOM,
    SCORE,
    TOOL,
    TRUTH,
    Player,
    data,
    hermes,
    loop_key,
    tool_keys,
    trained,
    write,
)
from tests.support.runs import read_metrics, tiny_run, train

ROOT = Path(__file__).parents[2]
MINE = "rollout.agent.default_agent_loop=mine"


@pytest.fixture
def verls_loops(tmp_path):
    """The key that names verl 0.9.1's own two files. Its package is downloaded once, which needs a network."""
    folder = ROOT / ".null_gpu_cache/verl-0.9.1"
    if not any(folder.glob("*.dist-info")):
        uv = shutil.which("uv") or ROOT / ".venv-uv/bin/uv"
        options = ["--python", sys.executable, "--no-deps", "--target", folder]
        subprocess.run([uv, "pip", "install", *options, "verl==0.9.1"], check=True)
    loops = folder / "verl/experimental/agent_loop"
    listed = [
        {"name": "tool_agent", "_target_": f"{loops}/tool_agent_loop.py:ToolAgentLoop"},
        {"name": "single_turn_agent", "_target_": f"{loops}/single_turn_agent_loop.py:SingleTurnAgentLoop"},
    ]
    return f"rollout.agent.agent_loop_config_path={write(tmp_path / 'loops.yaml', json.dumps(listed))}"


@pytest.mark.slow
def test_verls_own_tool_loop_plays_as_the_built_in_loop_does(tmp_path, verls_loops):
    turns = hermes("act", how="paid") + hermes("check", answer="57") + END, hermes("act", how="dict") + END, DONE
    played = []
    for keys in [], [verls_loops]:
        player = Player("data.max_response_length=3000", *tool_keys(tmp_path), *keys)
        outcome = player.play(*turns, extra_info=TRUTH)
        rewards = sum(outcome.record["extra_info"]["tool_rewards"])
        played.append((player.script.prompts, trained(player, outcome), rewards, sorted(outcome.tool_runs)))
    assert played[0] == played[1] and played[1][1] == [("".join(turns), None)]
    failing = player.play(hermes("act", how="nothing") + END, DONE)
    assert "Error executing tool" in player.script.prompts[1] and failing.record["counts"]["tool_errors"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("loop", "turns"), [("tool_agent", 4), ("single_turn_agent", 2)])
def test_verls_own_loops_train_unedited(shells, model, tmp_path, verls_loops, loop, turns):
    reward = "def compute_score(data_source, solution_str, ground_truth): return sum(solution_str.encode()) % 3"
    keys = [verls_loops, f"rollout.agent.default_agent_loop={loop}"]
    keys += [f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', TOOL)}"]
    keys += [f"reward.custom_reward_function.path={write(tmp_path / 'mine.py', reward)}"]
    step = train(shells, model, tmp_path, *data(tmp_path), *ROOM, *keys)[1]
    assert step[GAP] < 1e-4 and step["actor/grad_norm"] > 0 and step["agent/failed_episodes"] == 0
    assert step["num_turns/max"] == turns and (step["tool_call_counts/mean"] > 0) == (loop == "tool_agent")


def test_each_output_has_its_own_advantage_and_a_masked_one_has_no_gradient(shells, model, tmp_path):
    body = """
        short = {"max_tokens": 4}
        a, b = [(await self.server_manager.generate(prompt_ids=p, sampling_params=short)).token_ids for _ in "ab"]
        if row["raw_prompt"][0]["content"] == "1?":
            return output(p, a, [0] * len(a), reward_score=row["index"] + sum(a) % 2)
        return [output(p, a, reward_score=1), output(p, b, reward_score=0, metrics={"searches": 3})]
    """
    keys = loop_key(tmp_path, body), MINE, NO_REWARD, "algorithm.norm_adv_by_std_in_grpo=false"
    with tiny_run(shells, model, tmp_path, *data(tmp_path), *ROOM, *keys) as run:
        batch, scores = sample(run, run.draw())
        batch = batch.join(scores)
        run.setup.flow(run)
    is_masked = torch.tensor([messages[0]["content"] == "1?" for messages in batch["raw_prompt"]])
    assert is_masked.any() and ((batch["response_mask"].sum() == 0) == is_masked).all()
    assert batch["score"][~is_masked].tolist() == [1, 0] * (int((~is_masked).sum()) // 2)
    step = read_metrics(tmp_path / "run")[1]
    assert (step["critic/advantages/max"], step["critic/advantages/min"]) == (0.5, -0.5) and step[GAP] < 1e-4
    assert step["agent/failed_episodes"] == 0 and step["agent_loop/searches/mean"] == 3


@pytest.mark.slow
def test_a_step_whose_episodes_are_all_masked_changes_no_weight(shells, model, tmp_path):
    body = "a = await self.ask(p)\nreturn output(p, a, [0] * len(a), reward_score=sum(a) % 5)"
    keys = loop_key(tmp_path, body), MINE, NO_REWARD, "rollout.temperature=2", "actor.optim.weight_decay=0"
    with tiny_run(shells, model, tmp_path, *data(tmp_path), *ROOM, *keys) as run:
        run.setup.flow(run)
        run.actor.export(tmp_path / "after").result()
    before, after = (load_file(next(folder.glob("*.safetensors"))) for folder in (model, tmp_path / "after"))
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert read_metrics(tmp_path / "run")[1]["actor/grad_norm"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("key", ["algorithm.adv_estimator=gae", "algorithm.max_staleness=1"])
def test_masks_and_several_scores_go_with_other_features(shells, model, tmp_path, key):
    body = """
        short = {"max_tokens": 4}
        a, b = [(await self.server_manager.generate(prompt_ids=p, sampling_params=short)).token_ids for _ in "ab"]
        return [output(p, a, [1] + [0] * (len(a) - 1), reward_score=1), output(p, b, reward_score=0)]
    """
    steps = train(shells, model, tmp_path, *data(tmp_path), *ROOM, loop_key(tmp_path, body), MINE, NO_REWARD, key)[1:]
    assert [(step[SCORE], step["agent/failed_episodes"]) for step in steps] == [(0.5, 0)] * 2
    assert all(step["critic/advantages/max"] > 0 > step["critic/advantages/min"] for step in steps)
