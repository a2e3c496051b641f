"""The tool loop, environments, verl's loops and agent functions, each in a worker's runner."""

import json
import sys

import pytest

from megaflow.agents.messages import FailedEpisode
from megaflow.errors import UserError
from tests.agents.support import CLASSES, DONE, END, FUNCTIONS, TOOL_YAML, Player, hermes, observations, write


def with_functions(tmp_path, *keys):
    path = write(tmp_path / "tools.py", FUNCTIONS)
    return Player(f"rollout.multi_turn.function_tool_path={path}", *(f"rollout.multi_turn.{key}" for key in keys))


def with_agent(tmp_path, source, *keys, kind="function"):
    return Player(f"rollout.agent.{kind}={write(tmp_path / 'agent.py', source)}:agent", *keys)


@pytest.mark.parametrize(
    ("written", "said", "counted", "runs"),
    [
        (hermes("act", how="nothing"), "Error: KeyError: 'nothing'", "tool_errors", 1),
        (hermes("act", how="exit"), "exit(3)", "tool_errors", 1),
        (hermes("act", how="hang"), "did not answer in 0.3 s", "tool_timeouts", 1),
        (hermes("act"), "'how' is a required property", "bad_calls", 0),
        (hermes("act", how=["dict"]), "not of type 'string'", "bad_calls", 0),
        (hermes("act", how="dict", extra=1), "unexpected keyword argument 'extra'", "bad_calls", 0),
        (hermes("fly", how="dict"), "there is no tool 'fly'", "bad_calls", 0),
        ('<tool_call>{"name": "act", </tool_call>', "could not be read", "bad_calls", 0),
        ("<tool_call>7</tool_call>", "could not be read", "bad_calls", 0),
        (hermes("act", how="dict") * 2, "may make only 1", "bad_calls", 1),
    ],
)
def test_a_bad_call_becomes_a_message_and_is_counted_and_never_retried(tmp_path, written, said, counted, runs):
    episode = with_functions(tmp_path, "tool_timeout_s=0.3", "max_parallel_calls=1").play(written + END, DONE)
    assert said in observations(episode)[-1] and episode.record["counts"][counted] == 1
    assert len(sys.modules["megaflow_agent_tools"].CALLS) == runs
    assert len(episode.rows) == 1 and not episode.is_truncated


@pytest.mark.parametrize(
    ("side", "kept"),
    [("left", "...(truncated)...xxxx"), ("right", "éééé...(truncated)..."), ("middle", "éé...(truncated)...xx")],
)
def test_a_long_reply_is_cut_by_its_characters_and_counted(tmp_path, side, kept):
    player = with_functions(tmp_path, "max_tool_response_length=4", f"tool_response_truncate_side={side}")
    episode = player.play(hermes("act", how="long") + END, DONE)
    assert observations(episode) == [kept] and episode.record["counts"]["cut_tool_replies"] == 1


def test_a_functions_results_and_rewards_are_recorded(tmp_path):
    player = with_functions(tmp_path, "max_parallel_calls=2")
    episode = player.play(hermes("act", how="dict") + END, hermes("act", how="paid") * 2 + END, DONE)
    assert observations(episode) == ['{"n": 1}', "ok", "ok"]
    assert episode.record["extra_info"] | {"tool_rewards": [0.5, 0.5], "num_turns": 6} == episode.record["extra_info"]
    assert '"n"' in episode.record["text"] and '"n"' not in episode.record["own_words"]


@pytest.mark.parametrize(("limit", "calls"), [("max_assistant_turns=2", 1), ("max_user_turns=2", 2)])
def test_at_a_limit_on_turns_no_tool_runs_for_nothing(tmp_path, limit, calls):
    episode = with_functions(tmp_path, limit).play(*[hermes("act", how="dict") + END] * 5)
    assert len(sys.modules["megaflow_agent_tools"].CALLS) == len(observations(episode)) == calls
    assert episode.is_truncated


def test_tools_that_block_wait_side_by_side(tmp_path):
    player = with_functions(tmp_path)
    episodes = [player.begin(hermes("act", how="meet") + END, DONE) for _ in range(80)]
    assert [observations(episode.result(120)) for episode in episodes] == [["met"]] * 80


def test_verls_tool_classes_run_as_they_are(tmp_path):
    write(tmp_path / "my_checks.py", CLASSES)
    player = with_functions(tmp_path, f"tool_config_path={write(tmp_path / 'tools.yaml', TOOL_YAML)}")
    extra_info = {"tools_kwargs": {"check": {"create_kwargs": {"truth": "57"}}}, "tool_selection": ["check"]}
    turns = hermes("check", answer="5") + END, hermes("check", answer=57) + END, DONE
    episode = player.play(*turns, extra_info=extra_info, agent_name="tool_agent")
    assert observations(episode) == ["False 1", "True 1"]
    assert episode.record["extra_info"]["tool_rewards"] == [0, 2] and episode.record["extra_info"]["tries"] == 2
    assert "check:Check an answer.:answer;" in player.script.prompts[0] and "act:" not in player.script.prompts[0]
    (row,) = player.play(hermes("check", answer="5") + END, agent_name="single_turn_agent").rows
    assert row.prompt.tolist() == [9, 8]


def test_a_tool_class_that_blocks_times_out_and_is_released_afterwards(tmp_path):
    source = """
        import threading
        from verl.tools.base_tool import BaseTool

        class Check(BaseTool):
            may_end, is_released = threading.Event(), threading.Event()

            def execute(self, instance_id, parameters, **kwargs):
                self.may_end.wait(20)

            def release(self, instance_id):
                self.is_released.set()
    """
    write(tmp_path / "my_waits.py", source)
    listed = write(tmp_path / "tools.yaml", TOOL_YAML.replace("my_checks", "my_waits"))
    player = with_functions(tmp_path, f"tool_config_path={listed}", "tool_timeout_s=0.3")
    episode = player.play(hermes("check", answer="5") + END, DONE)
    tool = sys.modules["my_waits"].Check
    assert "did not answer" in observations(episode)[0] and not tool.is_released.is_set()
    tool.may_end.set()
    assert tool.is_released.wait(60)


def test_an_mcp_servers_tools_are_called_over_stdio(tmp_path, capfd):
    server = """
        from mcp.server import MCPServer

        server = MCPServer("sums")

        @server.tool()
        def divide(a: int, b: int) -> str:
            "Divide."
            if a < 0:
                __import__("os")._exit(1)
            return str(a // b)

        server.run()
    """
    servers = {"mcpServers": {"sums": {"command": sys.executable, "args": [str(write(tmp_path / "s.py", server))]}}}
    player = Player(f"rollout.multi_turn.tool_config_path={write(tmp_path / 'mcp.json', json.dumps(servers))}")
    episode = player.play(hermes("divide", a=6, b=2) + END, hermes("divide", a=1, b=0) + END, DONE)
    right, wrong = observations(episode)
    assert right == "3" and wrong.startswith("Error") and episode.record["counts"]["tool_errors"] == 1
    for a in -1, 6:
        failed = player.play(hermes("divide", a=a, b=2) + END, DONE)
        assert isinstance(failed, FailedEpisode) and "'sums' has ended" in failed.reason


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tools: [", "cannot read"),
        ("", "a list under `tools`"),
        ("tools: [{config: {}}]", "should have a class_name"),
        ("tools: [{class_name: no_such.Tool}]", "No module named 'no_such'"),
        ("tools: [{class_name: verl.tools.base_tool.BaseTool}]", "has no schema"),
        ("mcpServers: {web: {url: somewhere}}", "over stdio only"),
        ("mcpServers: {gone: {command: /no/such/program}}", "did not start"),
        ("tools: [{class_name: verl.tools.base_tool.BaseTool, tool_schema: {function: {name: act}}}]", "2 tools are"),
    ],
)
def test_a_bad_tool_file_is_refused_with_its_cause(tmp_path, capfd, text, words):
    with pytest.raises(UserError, match=words):
        with_functions(tmp_path, f"tool_config_path={write(tmp_path / 'tools.yaml', text)}")


@pytest.mark.parametrize(
    ("reset", "step"),
    [
        ("f'seed {seed}'", "(f'not {action}', 0.25, action == 'b')"),
        ("(f'seed {seed}', {})", "(f'not {action}', 0.25, False, action == 'b', {})"),
        ("Seen(f'seed {seed}', None, False)", "Seen(f'not {action}', 0.25, action == 'b')"),
        ("{'observation': f'seed {seed}'}", "{'observation': f'not {action}', 'reward': 0.25, 'done': action == 'b'}"),
    ],
    ids=["plain", "Gym", "OpenEnv", "dicts"],
)
def test_an_environment_is_played_with_a_reward_for_each_turn(tmp_path, reset, step):
    source = f"""
        import dataclasses, threading

        @dataclasses.dataclass
        class Seen:
            text: str
            reward: float
            done: bool

        class agent:
            closed = 0

            def reset(self, seed):
                self.thread = threading.get_ident()
                return {reset}

            def step(self, action):
                assert self.thread == threading.get_ident()
                return {step}

            async def close(self):
                agent.closed += 1
    """
    player = with_agent(tmp_path, source, kind="environment")
    episode = player.play(f"a{END}", f"b{END}", f"c{END}")
    first = f"<|go|>user\nGo.\n\nseed 5{END}\n<|go|>assistant\n"
    assert player.script.prompts == [first, f"{first}a{END}\n<|go|>user\nnot a{END}\n<|go|>assistant\n"]
    (row,) = episode.rows
    assert row.turn_rewards.nonzero()[0].tolist() == [1, len(row.response) - 1] and row.turn_rewards.sum() == 0.5
    assert sys.modules["megaflow_agent_agent"].agent.closed == 1


@pytest.mark.parametrize(
    ("step", "shown"),
    [
        ("(0, 0, False)", "0"),
        ("([], 0, False)", "[]"),
        ("(numpy.zeros(2000, int), 0, False)", str([0] * 2000)),
        ("{'text': 'cold', 'reward': 0, 'done': False, 'truncated': False, 'info': {'answer': 57}}", "cold"),
    ],
    ids=["zero", "empty", "array", "with info"],
)
def test_an_observation_is_shown_whole_and_nothing_else_is(tmp_path, step, shown):
    source = f"""
        import numpy

        class agent:
            def reset(self): pass
            def step(self, action): return ("", 1, True) if action == "b" else {step}
    """
    path = write(tmp_path / "agent.py", source)
    player = Player(f"rollout.agent.environment={path}:agent", context=9000)
    assert observations(player.play(f"a{END}", f"b{END}", budget=8000)) == [shown]


def test_verls_agent_loop_runs_as_it_is(tmp_path):
    loop = """
        from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
        from verl.experimental.agent_loop.tool_parser import ToolParser
        from verl.utils.profiler import simple_timer

        @register("twice")
        class Twice(AgentLoopBase):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.length = self.config.actor_rollout_ref.rollout.response_length
                self.hint = kwargs.get("hint", "none")

            async def run(self, sampling_params, **kwargs):
                prompt = await self.apply_chat_template(kwargs["raw_prompt"])
                generate = self.server_manager.generate
                metrics = {}
                with simple_timer("generate_sequences", metrics):
                    a = await generate(request_id="x", prompt_ids=prompt, sampling_params={"temperature": 0})
                _, calls = await ToolParser.get_tool_parser("hermes", self.tokenizer).extract_tool_calls(a.token_ids)
                message = {"role": "tool", "content": calls[0].name + self.hint}
                given = await self.apply_chat_template([message], remove_system_prompt=True)
                ids = a.token_ids + given
                b = await generate(request_id="x", prompt_ids=prompt + ids, sampling_params=sampling_params)
                mask = [1] * len(a.token_ids) + [0] * len(given) + [1] * len(b.token_ids)
                return AgentLoopOutput(
                    prompt_ids=prompt, response_ids=ids + b.token_ids, response_mask=mask, metrics=metrics,
                    reward_score=self.length, num_turns=4, extra_fields={"mask": mask},
                )
    """
    write(tmp_path / "my_loops.py", loop)
    listed = write(tmp_path / "loops.yaml", "[{name: hinted, _target_: my_loops.Twice, hint: '!'}]")
    player = Player(f"rollout.agent.agent_loop_config_path={listed}", "data.max_response_length=77")
    for name, hint in {"twice": "none", "hinted": "!"}.items():
        episode = player.play(hermes("up") + END, DONE, agent_name=name)
        (row,) = episode.rows
        assert (row.turns >= 0).tolist() == episode.record["extra_info"]["mask"] and not episode.notes
        assert player.script.prompts[1].endswith(f"</tool_call>{END}\n<|go|>tool\nup{hint}{END}\n<|go|>assistant\n")
        assert episode.record["verdict"]["score"] == 77 and player.script.requests[0].sampling.temperature == 1


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("raise ValueError('mine')", "ValueError: mine"),
        ("raise SystemExit(1)", "exit(1)"),
        ("raise asyncio.CancelledError", "CancelledError"),
        ("return float('nan')", "returned nan"),
        ("return 'good'", "returned 'good'"),
        ("await asyncio.sleep(60)", "timeout_s=0.5"),
        ("await model.chat([{'role': 'user'}])", "has no content"),
    ],
)
def test_an_agent_that_fails_keeps_its_rows_and_the_next_one_runs(tmp_path, ending, words):
    source = f"""
        import asyncio, time

        async def agent(task, model):
            await model.chat(task.messages)
            if task.row["fails"]:
                {ending}
            return {{"score": 2, "style": 0.5}}
    """
    player = with_agent(tmp_path, source, "rollout.agent.timeout_s=0.5")
    failed = player.play(DONE, fails=True)
    assert words in failed.reason and failed.record["failure"] == "agent" and len(failed.rows) == 1
    assert player.play(DONE, fails=False).record["verdict"] == {"score": 2, "style": 0.5}


def test_a_limit_ends_an_agent_as_cut_off_and_not_as_failed(tmp_path):
    source = """
        async def agent(task, model):
            while True:
                task.messages += [(await model.chat(task.messages)).message, {"role": "user", "content": "More."}]
    """
    player = with_agent(tmp_path, source)
    episode = player.play(*[DONE] * 9, budget=80)
    assert episode.is_truncated and episode.record["verdict"] is None
    assert 40 < len(episode.rows[0].response) == episode.record["tokens"] <= 80
    silent = with_agent(tmp_path, "def agent(task, model): return 1").play()
    assert isinstance(silent, FailedEpisode) and "never called" in silent.reason


def test_a_limit_cuts_off_though_a_call_beside_it_has_gone_on(tmp_path):
    source = """
        import asyncio

        async def agent(task, model):
            await asyncio.gather(model.chat([{"role": "user", "content": "x" * 5000}]), model.chat(task.messages))
    """
    assert with_agent(tmp_path, source).play(DONE).is_truncated
