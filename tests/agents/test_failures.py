"""Whose fault a failure is, and what tools and environments hand to the model, each in a worker's runner."""

import json
import sys
from pathlib import Path

import mcp  # noqa: F401  It keeps the stderr of its import, which a test's capture would close
import pytest

from megaflow.agents.messages import FailedEpisode
from megaflow.errors import UserError
from tests.agents.support import END, Player, hermes, write

DONE = f"Done.{END}"
KEY = "9f8e7d6c5b4a3/planted+key"


def with_agent(tmp_path, source, *keys, kind="function"):
    return Player(f"rollout.agent.{kind}={write(tmp_path / 'agent.py', source)}:agent", *keys)


def with_tool(tmp_path, body, *keys, parameters="", schema=None, module="megaflow.extend"):
    schema = {"name": "act", "description": "Act.", "parameters": {"type": "object", "properties": {}} | (schema or {})}
    source = f"""
        import os, subprocess
        from {module} import function_tool
        from megaflow.errors import *
        from megaflow.extend import ToolResponse

        @function_tool(schema={schema!r})
        def act({parameters}):
            {body}
    """
    path = write(tmp_path / "tools.py", source)
    return Player(f"rollout.multi_turn.function_tool_path={path}", *(f"rollout.multi_turn.{key}" for key in keys))


def with_step(tmp_path, step, reset="None"):
    source = f"""
        import collections, dataclasses

        Step = collections.namedtuple("Step", "observation done reward")

        @dataclasses.dataclass
        class BoardObservation:
            board: str
            moves: int
            reward: float = 0
            done: bool = False

        class agent:
            def reset(self): return {reset}
            def step(self, action): return ("", 1, True) if action == "Done." else {step}
    """
    return with_agent(tmp_path, source, kind="environment")


def told(episode):
    return [m["content"] for m in episode.record["extra_info"]["messages"][1:] if m["role"] != "assistant"]


@pytest.mark.parametrize(
    ("ending", "failure", "is_reported"),
    [
        ("int(reply.text)", "agent", True),
        ("open(reply.text)", "agent", True),
        ("open(reply.text * 99)", "agent", True),
        ("raise PolicyError('no number')", "policy", False),
        ("raise ExceptionGroup('', [PolicyError()])", "policy", False),
        ("await model.chat('x' * 5000)", "unfinished", False),
    ],
)
def test_an_episode_whose_failure_the_model_may_have_caused_keeps_its_tokens(tmp_path, ending, failure, is_reported):
    source = f"""
        async def agent(task, model):
            reply = await model.chat(task.messages)
            from megaflow.errors import PolicyError
            {ending}
    """
    player = with_agent(tmp_path, source)
    episode = player.play(f"fifty{END}")
    assert player.tokenizer.decode(episode.rows[0].response) == f"fifty{END}"
    assert episode.record["failure"] == failure and bool(episode.reason) == is_reported


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("await model.chat('a'); raise InfrastructureError('the sandbox is down')", "the sandbox is down"),
        ("await model.chat('a'); raise ConnectionRefusedError('no sandbox')", "no sandbox"),
        ("await model.chat('a'); raise OSError(28, 'No space left')", "No space left"),
        ("await model.chat('a'); raise ExceptionGroup('', [ConnectionResetError('gone')])", "gone"),
        ("raise KeyError('before any reply')", "before any reply"),
        ("raise PolicyError('before any reply')", "before any reply"),
    ],
)
def test_an_episode_whose_failure_the_model_cannot_have_caused_is_left_out(tmp_path, body, words):
    episode = with_agent(tmp_path, f"from megaflow.errors import *\nasync def agent(task, model): {body}").play(DONE)
    assert isinstance(episode, FailedEpisode) and words in episode.reason


def test_a_blocked_event_loop_is_named_with_its_line_and_is_not_the_models_fault(tmp_path):
    source = """
        import asyncio, time

        async def agent(task, model):
            await model.chat(task.messages)
            if task.row["blocks"]:
                time.sleep(2.5)
            await asyncio.sleep(0.8)
            return 1
    """
    player = with_agent(tmp_path, source, "rollout.agent.timeout_s=1.5")
    for episode in [player.begin(DONE, blocks=False), player.begin(DONE, blocks=True)]:
        failed = episode.result(60)
        assert isinstance(failed, FailedEpisode) and "blocked the event loop" in failed.reason
        assert "agent.py" in failed.reason and "time.sleep(2.5)" in failed.reason


def test_by_default_every_call_runs_and_no_reply_is_cut(tmp_path):
    episode = with_tool(tmp_path, "return 'x' * 600").play(hermes("act") * 3 + END, DONE)
    assert told(episode) == ["x" * 600] * 3 and not episode.notes


def test_what_a_users_limit_cuts_gets_a_note(tmp_path):
    player = with_tool(tmp_path, "return 'x' * 600", "max_parallel_calls=1", "max_tool_response_length=99")
    notes = " ".join(player.play(hermes("act") * 2 + END, DONE).notes)
    assert "max_parallel_calls=1" in notes and "max_tool_response_length=99" in notes


def test_a_reply_that_cannot_fit_cuts_the_episode_off(tmp_path):
    episode = with_tool(tmp_path, "return 'x' * 10**8").play(hermes("act") + END, DONE)
    assert episode.is_truncated and told(episode) == []


@pytest.mark.parametrize(
    ("body", "counted", "failures"),
    [
        ("raise KeyError('k')", "tool_errors", 1),
        ("raise subprocess.TimeoutExpired('ls', 1)", "tool_timeouts", 1),
        ("raise PolicyError('no such city')", "bad_calls", 0),
    ],
)
def test_a_tool_that_blames_the_model_has_not_failed(tmp_path, body, counted, failures):
    episode = with_tool(tmp_path, body).play(hermes("act") + END, DONE)
    assert told(episode)[0].startswith("Error: ") and episode.record["counts"][counted] == 1
    assert sum(failure is not None for _, failure in episode.tool_runs) == failures and len(episode.tool_runs) == 1


def test_a_tools_infrastructure_error_leaves_the_episode_out(tmp_path):
    episode = with_tool(tmp_path, "raise InfrastructureError('no quota')").play(hermes("act") + END, DONE)
    assert isinstance(episode, FailedEpisode) and "no quota" in episode.reason


@pytest.mark.parametrize(
    ("module", "returned", "shown", "rewards"),
    [
        ("megaflow.extend", "'Oslo', 709000", '["Oslo", 709000]', []),
        ("megaflow.extend", "'Oslo', 709000, None", '["Oslo", 709000, null]', []),
        ("megaflow.extend", "59.9, 10.7", "[59.9, 10.7]", []),
        ("megaflow.extend", "'a', 'b', 'c', 'd'", '["a", "b", "c", "d"]', []),
        ("megaflow.extend", "ToolResponse(text='ok'), 2", "ok", [2]),
        ("verl.tools.function_tool", "'Oslo', 709000", '["Oslo", 709000]', []),
        ("verl.tools.function_tool", "'Oslo', 'Norway'", '["Oslo", "Norway"]', []),
        ("verl.tools.function_tool", "'ok', 0.5", "ok", [0.5]),
        ("verl.tools.function_tool", "'ok', 5, {'ms': 3}", "ok", [5]),
    ],
)
def test_a_tuple_is_data_unless_it_has_the_form_of_a_reply_and_a_reward(tmp_path, module, returned, shown, rewards):
    episode = with_tool(tmp_path, f"return {returned}", module=module).play(hermes("act") + END, DONE)
    assert told(episode) == [shown] and episode.record["extra_info"]["tool_rewards"] == rewards
    assert bool(episode.notes) == (not rewards)


@pytest.mark.parametrize("reward", ["float('nan')", "float('inf')", "'good'"])
def test_a_tools_reward_that_is_no_number_fails_the_episode(tmp_path, reward):
    episode = with_tool(tmp_path, f"return ToolResponse(text='ok'), {reward}").play(hermes("act") + END, DONE)
    assert "should be a finite number" in episode.reason and episode.record["extra_info"]["tool_rewards"] == []


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
PAIR = {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]}


@pytest.mark.parametrize(
    ("schema", "of_value", "right", "arrives", "wrong"),
    [
        ({}, {"type": "integer", "nullable": True}, None, "None", "7"),
        ({}, {"type": "string", "enum": ["a"], "nullable": True}, None, "None", "b"),
        (DRAFT_7, PAIR, ["a", 1], "['a', 1]", [1, "a"]),
        ({}, PAIR, ["a", 1], "['a', 1]", [1, "a"]),
        ({}, {"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, "1", 0),
        ({}, {"type": "string", "pattern": r"^\p{L}+$"}, "Tromsø", "'Tromsø'", "A1"),
        (DRAFT_7, {"type": "string", "pattern": r"^\p{L}+$"}, "Tromsø", "'Tromsø'", "A1"),
        ({}, {"type": "string"}, 57, "'57'", [57]),
        ({}, {"type": "integer"}, 2.0, "2", None),
    ],
)
def test_arguments_are_checked_as_the_schema_means_them(tmp_path, schema, of_value, right, arrives, wrong):
    schema = schema | {"properties": {"value": of_value}}
    player = with_tool(tmp_path, "return repr(value)", parameters="value", schema=schema)
    got, refusal = told(player.play(hermes("act", value=right) + END, hermes("act", value=wrong) + END, DONE))
    assert got == arrives and refusal.startswith("Error: bad arguments for act")


def test_parameters_that_are_a_schema_in_no_draft_are_refused(tmp_path):
    with pytest.raises(UserError, match="no JSON schema"):
        with_tool(tmp_path, "pass", schema={"properties": {"value": {"type": "text"}}})


def test_the_model_gets_all_the_text_of_an_mcp_result(tmp_path, capfd):
    server = """
        from mcp.server import MCPServer
        from mcp.types import CallToolResult, EmbeddedResource, TextResourceContents

        server = MCPServer("notes")

        @server.tool()
        def note() -> CallToolResult:
            "Read."
            resource = TextResourceContents(uri="note://1", text="Buy milk")
            return CallToolResult(content=[EmbeddedResource(type="resource", resource=resource)])

        @server.tool()
        def count() -> CallToolResult:
            "Count."
            return CallToolResult(content=[], structured_content={"notes": 1})

        server.run()
    """
    servers = {"mcpServers": {"notes": {"command": sys.executable, "args": [str(write(tmp_path / "s.py", server))]}}}
    player = Player(f"rollout.multi_turn.tool_config_path={write(tmp_path / 'mcp.json', json.dumps(servers))}")
    assert told(player.play(hermes("note") + END, hermes("count") + END, DONE)) == ["Buy milk", '{"notes": 1}']


def test_an_environment_gets_the_turn_as_it_was_written(tmp_path):
    turn = "<think>Count.</think>\n<solution>57</solution>"
    assert told(with_step(tmp_path, "(action, 0, False)").play(turn + END, DONE)) == [turn]


@pytest.mark.parametrize(
    ("step", "is_cut_off"),
    [
        ("('', 0.5, False, True, {})", True),
        ("('', 0.5, True, {'TimeLimit.truncated': True})", True),
        ("{'observation': '', 'reward': 0.5, 'terminated': False, 'truncated': True}", True),
        ("{'observation': '', 'reward': 0.5, 'done': False, 'truncated': True}", True),
        ("('', 0.5, True, False, {})", False),
        ("('', 0.5, True, {'steps': 1})", False),
        ("Step('', True, 0.5)", False),
    ],
)
def test_gyms_truncated_cuts_the_episode_off_with_what_it_has_earned(tmp_path, step, is_cut_off):
    episode = with_step(tmp_path, step).play(f"a{END}", DONE)
    assert episode.is_truncated == is_cut_off and episode.record["turn_rewards"] == [0.5]
    assert episode.record.get("failure") is None


@pytest.mark.parametrize("place", ["step", "reset"])
def test_further_fields_beside_an_unnamed_observation_are_refused(tmp_path, place):
    result = "{'text': 'cold', 'answer': 57, 'reward': 0, 'done': False}"
    player = with_step(tmp_path, result, reset=result if place == "reset" else "None")
    episode = player.play(f"a{END}", DONE)
    assert isinstance(episode, FailedEpisode) and "text, answer" in episode.reason
    assert not any("57" in prompt for prompt in player.script.prompts)


@pytest.mark.parametrize(
    ("step", "shown"),
    [
        ("{'observation': 'cold', 'answer': 57, 'reward': 0, 'done': False}", "cold"),
        ("BoardObservation('x.o', 2)", '{"board": "x.o", "moves": 2}'),
        ("({'out': 'a', 'truncated': True}, 0, False)", '{"out": "a", "truncated": true}'),
    ],
)
def test_what_is_declared_an_observation_is_shown(tmp_path, step, shown):
    assert told(with_step(tmp_path, step).play(f"a{END}", DONE)) == [shown]


@pytest.mark.parametrize(
    "body",
    [
        "raise OSError('https://search.example/?q=a&k=' + quote_plus(os.environ['SEARCH_API_KEY']))",
        "return 'SEARCH_API_KEY is ' + os.environ['SEARCH_API_KEY']",
        "raise OSError('https://search.example/?api_key=9f8e7d6c5b4a3written')",
    ],
)
def test_a_key_in_what_a_tool_says_reaches_neither_the_model_nor_the_record(tmp_path, monkeypatch, body):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    player = with_tool(tmp_path, f"from urllib.parse import quote_plus; {body}")
    episode = player.play(hermes("act") + END, DONE)
    assert "***" in player.script.prompts[1] and "9f8e7d" not in str([player.script.prompts, episode[3:]])


def test_a_key_that_a_tools_file_holds_does_not_reach_the_model(tmp_path):
    source = """
        from megaflow.extend import function_tool

        API_KEY = "0a1b2c3d4e5f-in-the-file"

        @function_tool(schema={"name": "act", "description": "Act.", "parameters": {"properties": {}}})
        def act():
            return f"{API_KEY} has expired"
    """
    player = Player(f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', source)}")
    assert told(player.play(hermes("act") + END, DONE)) == ["*** has expired"]


@pytest.mark.parametrize("step", ["int(action)", "None"])
def test_a_failed_step_stays_the_models_though_closing_fails_too(tmp_path, step):
    source = f"""
        class agent:
            def reset(self): pass
            def step(self, action): return {step}
            def close(self): self.moves.clear()
    """
    assert with_agent(tmp_path, source, kind="environment").play(f"fifty{END}").record["failure"] == "agent"


def test_the_shipped_harness_blames_the_model_for_giving_no_answer():
    player = Player(f"rollout.agent.function={Path(__file__).parents[2]}/examples/agents/harness.py:solve")
    episode = player.play(f"It is 56.{END}", END)
    assert episode.record["failure"] == "policy" and len(episode.rows) == 2
