"""Whole runs of agents on the real SGLang, Megatron and Ray."""

import json
import re
import sys
from pathlib import Path

import pytest
import ray
import torch
import transformers
from ray import cloudpickle

from megaflow.cli import main
from megaflow.data.batch_files import read_batch
from megaflow.errors import RunError
from megaflow.extend import sample
from megaflow.sampling.messages import Sampling
from tests.agents.support import GAP, NO_REWARD, ROOM, SCORE, TOOL, data, write
from tests.flows.support import assert_same_model
from tests.support import oracle
from tests.support.runs import megatron, read_metrics, tiny_overrides, tiny_run, train, write_rows

# It branches, edits its history and retries, and its score depends on all that it has been told.
BRANCHING = """
    import zlib
    from megaflow.errors import InfrastructureError

    async def solve(task, model):
        first = await model.chat(task.messages, max_tokens=5)
        model.reward_turn(0.25)
        going_on = [*task.messages, first.message, {"role": "user", "content": "More"}]
        aside = await model.chat([{"role": "user", "content": "Aside"}], max_tokens=4)
        second = await model.chat(going_on, stop=["e", "t", "a"], max_tokens=20)
        edited = await model.chat([*task.messages, {"role": "assistant", "content": "x"}, going_on[-1]], max_tokens=4)
        digest = zlib.crc32((first.text + aside.text + second.text + edited.text).encode())
        if task.messages[0]["content"].startswith("3") and digest % 2:
            raise InfrastructureError("the sandbox is down")
        return digest % 3
"""


def agent(folder, source=BRANCHING):
    return f"rollout.agent.function={write(folder / 'agent.py', source)}:solve", "rollout.agent.max_failure_share=0.25"


def samples(folder, name):
    return [json.loads(line) for line in (folder / f"run/samples/{name}.jsonl").read_text().splitlines()]


def test_a_single_turn_agent_trains_as_a_run_without_agents(shells, model, tmp_path):
    source = """
        async def solve(task, model):
            await model.chat(task.messages)
    """
    keys = [*data(tmp_path), "data.val_files=null", "rollout.temperature=3", "trainer.total_training_steps=2"]
    plain = train(shells, model, tmp_path / "plain", *keys)
    played = train(shells, model, tmp_path / "played", *keys, *agent(tmp_path, source))
    for name in SCORE, "perf/response_tokens", "actor/grad_norm":
        assert [step[name] for step in played] == pytest.approx([step[name] for step in plain], rel=1e-5)
    assert all(step["actor/grad_norm"] > 0 for step in plain) and "num_turns/mean" in played[0]
    assert_same_model(tmp_path / "played/run/final", oracle.load(tmp_path / "plain/run/final"))


def test_the_bytes_through_the_driver_do_not_grow_with_an_episodes_turns(shells, model, tmp_path, monkeypatch):
    source = """
        async def solve(task, model):
            turns = task.ground_truth
            messages = list(task.messages)
            for _ in range(turns):  # however many they are, the conversation has the same length in the end
                messages.append({"role": "user", "content": "x" * (384 // turns - 22)})
                messages.append((await model.chat(messages, max_tokens=1)).message)
            return 1
    """
    received = []
    get = ray.get

    def counting_get(references, **options):
        value = get(references, **options)
        values = value if isinstance(references, list) else [value]
        # Empty polls come by the clock. Whatever holds tokens holds an array.
        received.extend(len(each) for each in map(cloudpickle.dumps, values) if b"numpy" in each)
        return value

    keys = *data(tmp_path), NO_REWARD, *agent(tmp_path, source), "data.max_response_length=440", ROOM[1]
    sizes = {}
    with tiny_run(shells, model, tmp_path, *keys, "rollout.temperature=0.1") as run:
        monkeypatch.setattr(ray, "get", counting_get)
        prompts = run.draw().repeat(1)
        for turns in 2, 12:
            received.clear()
            batch = run.sampler.generate(prompts.join(ground_truth=[turns] * 4), Sampling(440, 0.1), 0).result()
            assert batch["response_mask"].sum().tolist() == [turns] * 4
            sizes[turns] = sum(received)
    assert 0 < sizes[12] < 2 * sizes[2]  # with each turn's prompt, it would be over four times as many


def test_the_tool_loop_trains_and_a_built_in_scorer_reads_only_the_models_words(shells, model, tmp_path):
    keys = f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', TOOL)}", "reward.scorer=last_number"
    rows = train(shells, model, tmp_path, *data(tmp_path), *ROOM, NO_REWARD, *keys, "rollout.val_kwargs.n=2")
    step = rows[1]
    assert step[GAP] < 1e-4 and step["tool_call_counts/mean"] > 0.7 and step["num_turns/max"] == 4
    assert 0 < step[SCORE] < 1 and step["agent/cache_hit_ratio"] >= 0.9 and step["agent/rows_per_episode"] == 1
    assert step["perf/response_tokens"] < 16 * step["response_length/mean"], "the tool's replies are not sampled"
    assert step["perf/computed_tokens"] < step["perf/total_num_tokens"] / 2
    assert rows[0]["val-aux/num_turns/mean"] == 4
    shown = samples(tmp_path, "val_0")[0]
    assert [message["role"] for message in shown["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert re.search(r"look.*tool\n7.*It is \d", shown["output"], re.DOTALL) and shown["tool_rewards"] == [0.5]
    assert main(["report", str(tmp_path / "run")]) == 0 and "It is" in (tmp_path / "run/report.html").read_text()

    # The tool has said 7, and the model's turn after it is cut off before it can.
    cut = "data.max_response_length=72", "trainer.total_training_steps=1"
    rows = train(shells, model, tmp_path / "cut", *data(tmp_path), *ROOM, NO_REWARD, *keys, *cut)
    assert "tool\n7" in samples(tmp_path / "cut", "val_0")[0]["output"] and rows[0]["val-core/unknown/acc/mean@1"] == 0


def test_a_reward_function_gets_the_tools_rewards_and_the_conversation(shells, model, tmp_path):
    source = """
        def compute_score(data_source, solution_str, ground_truth, extra_info):
            said = [message["content"] for message in extra_info["messages"] if message["role"] == "tool"]
            has_all = said == ["7"] and "tool\\n7" in solution_str and extra_info["num_turns"] == 4
            return {"score": sum(extra_info["tool_rewards"]) + solution_str.endswith("7"), "has_all": has_all}
    """
    keys = [f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', TOOL)}"]
    keys += [f"reward.custom_reward_function.path={write(tmp_path / 'mine.py', source)}"]
    keys += ["algorithm.adv_estimator=remax", "trainer.total_training_steps=1"]
    before, step = train(shells, model, tmp_path, *data(tmp_path), *ROOM, *keys)
    assert before["val-aux/unknown/has_all/mean@1"] == 1 and step["critic/score/max"] == 1.5
    assert step["critic/advantages/max"] - step["critic/advantages/min"] >= 1


def test_exact_match_reads_the_last_turn_and_the_overlong_penalty_counts_every_branch(shells, model, tmp_path):
    source = """
        async def solve(task, model):
            await model.chat([{"role": "user", "content": "Aside"}], max_tokens=4)
            call = await model.chat(task.messages, task.tools)
            await model.chat([*task.messages, call.message, {"role": "tool", "content": "7"}], task.tools)
            model.episode.remarks.extra_fields |= {"turn_scores": [100], "spent": model.episode.tokens}
    """
    keys = [*data(tmp_path), *ROOM, NO_REWARD, *agent(tmp_path, source), "reward.scorer=exact_match"]
    keys += [f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', TOOL)}"]
    keys += ["reward.reward_kwargs={overlong_buffer_cfg:{len:160,log:true}}"]
    with tiny_run(shells, model, tmp_path, *keys) as run:
        prompts = run.draw()
        batch, scores = sample(run, prompts.join(ground_truth=["It is 7"] * len(prompts)))
        batch = batch.join(scores).by_episode()
    for verdict, record in zip(batch["verdict"], batch["episode_record"], strict=True):
        is_right = record["extra_info"]["messages"][-1]["content"] == "It is 7"
        assert verdict["score"] == pytest.approx(is_right - record["extra_info"]["spent"] / 160)
    assert any(verdict["acc"] for verdict in batch["verdict"])


def test_remaxs_baseline_faces_the_same_world_and_a_cut_off_without_a_score_is_noticed(shells, model, tmp_path, capsys):
    source = """
        async def solve(task, model):
            await model.chat(task.messages, max_tokens=2)
            if task.messages[0]["content"] == "1?":
                await model.chat([{"role": "user", "content": "x" * 999}])
            return {"score": 1 + task.seed % 1000}
    """
    keys = "algorithm.adv_estimator=remax", "trainer.total_training_steps=1"
    before, step = train(shells, model, tmp_path, *data(tmp_path), *ROOM, NO_REWARD, *agent(tmp_path, source), *keys)
    assert step["critic/advantages/max"] == step["critic/advantages/min"] == 0 < step[SCORE]
    assert not [name for name in before if "/acc/" in name]
    assert capsys.readouterr().err.count("set reward.truncated_score") == 1


def test_each_sampled_token_is_trained_once_with_the_log_prob_of_its_context(shells, model, tmp_path, capsys):
    layout = ["trainer.n_gpus_per_node=2", megatron("actor", tp=2), "rollout.temperature=2"]
    layout += ["rollout.agent.num_workers=2"]
    with tiny_run(shells, model, tmp_path, *data(tmp_path), *ROOM, NO_REWARD, *agent(tmp_path), *layout) as run:
        batch, scores = sample(run, run.draw())
        batch = batch.join(scores, run.actor.old_log_probs(batch))
        run.setup.flow(run)
    reference = oracle.load(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    columns = (batch[name].tolist() for name in ("prompts", "responses", "turns", "rollout_log_probs", "old_log_probs"))
    stopped = 0
    for prompt, response, turns, *log_probs in zip(*columns, strict=True):
        expected = oracle.score(reference, prompt, response, 2)[0].detach() * (torch.tensor(turns) >= 0)
        for found in log_probs:
            torch.testing.assert_close(torch.tensor(found), expected, rtol=0, atol=2e-4)
        pieces = [tokenizer.decode([token]) for token, turn in zip(response, turns, strict=True) if turn == 2]
        assert not re.search("[eta]", "".join(pieces[:-1])), "sampling stops with the token that has the stop string"
        stopped += bool(re.search("[eta]", "".join(pieces[-1:])))
    assert stopped
    for rows in batch.rows_by("episode"):
        assert set(batch.select(rows)["turns"].values.tolist()) - {-1} == {0, 1, 2, 3} and len(rows) >= 3
    assert set(batch["score"].tolist()) == {0.25, 1.25, 2.25}

    steps = read_metrics(tmp_path / "run")[1:]
    assert all(step[GAP] < 1e-4 and step["agent/rows_per_episode"] >= 3 for step in steps)
    assert all(step["agent/cache_hit_ratio"] == 1 for step in steps), "each episode stays on one of the two replicas"
    assert sum(step["agent/failed_episodes"] for step in steps) > 0 and min(s["critic/score/min"] for s in steps) > 0
    assert "InfrastructureError: the sandbox is down" in capsys.readouterr().err
    assert "[branch]" in samples(tmp_path, "train_latest")[0]["output"]


@pytest.mark.parametrize(
    "keys",
    [
        "algorithm={adv_estimator:gae,use_kl_in_reward:true} actor.loss_agg_mode=seq-mean-token-mean",
        "algorithm.filter_groups.enable=true data.gen_batch_size=8 actor.ppo_mini_batch_size=2",
        "flow=rest",
        pytest.param(
            "flow=safe_rlhf algorithm.adv_estimator=gae cost.custom_reward_function.path=FOLDER/reward.py",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["PPO", "dynamic sampling", "ReST", "Safe RLHF"],
)
def test_episodes_go_with_other_features(shells, model, tmp_path, keys):
    keys = keys.replace("FOLDER", str(tmp_path)).split()
    steps = train(shells, model, tmp_path, *data(tmp_path), *ROOM, NO_REWARD, *agent(tmp_path), *keys)[1:]
    assert len(steps) == 2 and all(step[GAP] < 1e-4 and step["perf/computed_tokens"] > 0 for step in steps)


@pytest.mark.slow
def test_episodes_that_were_played_ahead_survive_a_resume(shells, model, tmp_path, capsys):
    keys = [*data(tmp_path), *ROOM, NO_REWARD, *agent(tmp_path), "algorithm.one_step_off_policy=true"]
    keys += ["placement.pools={actor:1,rollout:1}", "data.val_files=null", "rollout.temperature=2"]
    whole = train(shells, model, tmp_path / "whole", *keys)
    train(shells, model, tmp_path / "parts", *keys, "trainer.stop_after_step=1")
    resumed = train(shells, model, tmp_path / "parts", *keys)
    for name in SCORE, "perf/response_tokens", "agent/failed_episodes", "actor/grad_norm":
        assert resumed[-1][name] == pytest.approx(whole[-1][name], rel=1e-4)
    assert resumed[-1]["training/off_policy/staleness"] == 1 and "samples anew" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_harness_in_another_process_trains_on_the_tokens_that_its_usage_reports(shells, model, tmp_path):
    harness = """
        import json, sys, openai

        client = openai.OpenAI()
        used = []

        def ask(messages):
            options = dict(stream=True, stream_options={"include_usage": True}, temperature=0, max_tokens=6)
            *chunks, last = client.chat.completions.create(model="any", messages=messages, **options)
            used.append(last.usage.completion_tokens)
            return {"role": "assistant", "content": "".join(chunk.choices[0].delta.content or "" for chunk in chunks)}

        history = json.loads(sys.argv[1])
        history += [ask(history), {"role": "user", "content": "More"}]
        answers = [ask(history), ask(history)]
        history[1] = {"role": "assistant", "content": "A summary"}
        answers.append(ask(history))
        print(json.dumps({"score": sum(map(ord, str(answers))) % 5, "used": sum(used)}))
    """
    source = f"""
        import json, os, subprocess

        async def solve(task, model):
            access = {{"OPENAI_BASE_URL": model.base_url, "OPENAI_API_KEY": model.api_key}}
            command = [{sys.executable!r}, {str(write(tmp_path / "harness.py", harness))!r}, json.dumps(task.messages)]
            return json.loads(subprocess.check_output(command, env=os.environ | access))
    """
    keys = "data.val_files=null", "data.train_batch_size=1", "rollout.temperature=2"
    for step in train(shells, model, tmp_path, *data(tmp_path), *ROOM, NO_REWARD, *agent(tmp_path, source), *keys):
        assert step["perf/response_tokens"] == 4 * step["reward/used/mean"] and step["agent/rows_per_episode"] >= 3
        assert step[GAP] < 1e-4 and step["actor/grad_norm"] > 0


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("raise KeyError('mine')", r"failed, over rollout.agent.max_failure_share=0.25(.|\n)*KeyError: 'mine'"),
        ("os._exit(1)", r"16 of 16 episodes failed(.|\n)*its worker died"),
        ("return None", "returned no score, and no reward can give one"),
    ],
    ids=["raises", "dies", "returns nothing"],
)
def test_agents_that_fail_stop_the_run_before_it_trains(shells, model, tmp_path, ending, words):
    source = f"""
        import asyncio, os

        async def solve(task, model):
            await model.chat(task.messages, stop=["<", "o", " "])
            if task.messages[0]["content"] in ("1?", "2?") or {"return" in ending}:
                {ending}
            await asyncio.sleep(500)
    """
    keys = [*data(tmp_path), *ROOM, NO_REWARD, *agent(tmp_path, source), "data.val_files=null"]
    with pytest.raises(RunError, match=words):
        train(shells, model, tmp_path, *keys)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_rewards_errors_count_among_its_own_calls_and_not_among_all_episodes(shells, model, tmp_path):
    source = """
        async def solve(task, model):
            await model.chat(task.messages, max_tokens=2)
            return None if task.messages[0]["content"] == "1?" else 1
    """
    reward = write(tmp_path / "mine.py", "def compute_score(**row): raise KeyError('mine')")
    keys = f"reward.custom_reward_function.path={reward}", "reward.max_error_share=0.5", "data.val_files=null"
    with pytest.raises(RunError, match="failed on 4 of 4 responses"):
        train(shells, model, tmp_path, *data(tmp_path), *ROOM, *agent(tmp_path, source), *keys)


FAILING_TOOL = """
    import os, subprocess
    from megaflow.extend import function_tool

    @function_tool(schema={"name": "look", "description": "Look.", "parameters": {"properties": {"key": {}}}})
    def look(key):
        print("asking with", os.environ["SEARCH_TOKEN_2"], "x" * 700_000, *["y" * 999] * 700, sep="\\n")
        subprocess.run("echo $SEARCH_TOKEN_2", shell=True)
        raise OSError(f"/{os.environ['SEARCH_TOKEN_2']}")
"""


def test_a_tool_that_always_fails_is_named_at_once_and_stops_the_run(shells, model, tmp_path, capsys):
    source = TOOL.replace('return "7", 0.5', "raise KeyError('index')")
    keys = f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', source)}", "data.val_files=null"
    with pytest.raises(RunError, match=r"look failed in (\d+) of \1 calls, over .*max_tool_failure_share=0.5"):
        train(shells, model, tmp_path, *data(tmp_path), *ROOM, *keys, "rollout.multi_turn.max_assistant_turns=2")
    assert re.search(r"note: the tool look failed(.|\n)*KeyError: 'index'", capsys.readouterr().err)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_planted_keys_appear_in_no_file_and_not_on_the_console(shells, model, tmp_path, capfd, monkeypatch):
    planted = {"SEARCH_TOKEN_2": "a1b2c3-planted", "ODD_NAME": "d4e5f6-planted"}
    for name, value in planted.items():
        monkeypatch.setenv(name, value)
    reward = """
        import os
        print(os.environ["SEARCH_TOKEN_2"])

        def compute_score(data_source, solution_str, ground_truth, db_pass, headers):
            print(db_pass, headers)
            if len(solution_str) % 4 == 0:
                raise OSError(f"{db_pass} {headers}")
            return {"score": len(solution_str) % 3, "error": f"{db_pass} {headers}"}
    """
    own = f"path:'{write(tmp_path / 'mine.py', reward)}'"
    arguments = "db_pass:'${oc.env:ODD_NAME}',headers:['X-Api-Key: 7g8h9i-planted']"
    keys = [*tiny_overrides(model, tmp_path), *data(tmp_path), *ROOM, "trainer.total_training_steps=1"]
    keys += [f"reward={{max_error_share:1,custom_reward_function:{{{own},reward_kwargs:{{{arguments}}}}}}}"]
    keys += [f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', FAILING_TOOL)}"]
    keys += ["rollout.multi_turn={max_tool_failure_share:1,max_assistant_turns:2}", "trainer.save_freq=1"]
    keys += [f"trainer.rollout_data_dir={tmp_path}/run/rollouts", "trainer.logger=[console,tensorboard]"]
    assert main(["plan", *keys]) == main(["train", *keys]) == main(["report", str(tmp_path / "run")]) == 0
    said = "".join(capfd.readouterr())
    assert "OSError: /***" in said and "planted" not in said.replace(tmp_path.name, "")
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [path for path in files if b"-planted" in path.read_bytes()]
    saved = read_batch(tmp_path / "run/rollouts/1.parquet")
    tokens = transformers.AutoTokenizer.from_pretrained(model).decode(saved["responses"].values)
    assert "OSError: /***" in tokens and "-planted" not in f"{tokens}{saved.columns}"
    logs = list((tmp_path / "run/logs").glob("agent-*"))
    assert sum(path.stat().st_size for path in logs) < 9 << 20 and "asking with\n***" in "".join(
        map(Path.read_text, logs)
    )


FAILS_ON_THE_LAST_ROW = """
async def agent(task, model):
    await model.chat(task.messages)
    if task.messages[-1]["content"] == "last":
        raise KeyError("index")
"""


@pytest.mark.slow
def test_generate_never_judges_failures_by_a_few_rows_that_are_left_over(shells, model, tmp_path):
    agent = f"rollout.agent.function={write(tmp_path / 'fails.py', FAILS_ON_THE_LAST_ROW)}:agent"
    rows = write_rows(tmp_path / "in.jsonl", ["a", "b", "c", "d", "last"])
    keys = [f"data.path={rows}", f"data.output_path={tmp_path / 'out.jsonl'}", "data.max_response_length=8"]
    keys += ["rollout.agent.max_concurrent=4", "rollout.agent.max_failure_share=0.25"]
    assert main(["generate", f"model.path={model}", agent, *keys]) == 0
    written = [json.loads(json.loads(line)["episodes"][0]) for line in (tmp_path / "out.jsonl").open()]
    assert [episode["failed"] for episode in written] == [False] * 4 + [True]


def test_generate_writes_whole_episodes(shells, model, tmp_path):
    tools = f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', TOOL)}"
    paths = data(tmp_path)[0].replace("train_files", "path"), f"data.output_path={tmp_path / 'out.jsonl'}"
    command = ["generate", f"model.path={model}", *paths, tools, "rollout={temperature:0.01,n:2}"]
    write(tmp_path / "tools.py", TOOL.replace('return "7", 0.5', "raise KeyError('index')"))
    assert main(command) == 1  # and none of these episodes may be kept
    write(tmp_path / "tools.py", TOOL)
    assert main(command) == 0
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert len(rows) == 4
    for row in rows:
        episode, _ = map(json.loads, row["episodes"])
        assert episode["messages"][2]["content"] == "7" and not episode["failed"]
        assert re.fullmatch(r'.*"look".*\nIt is \d', row["responses"][0])
