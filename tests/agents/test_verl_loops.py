"""Loops that are written for verl: their masks, scores and metrics, their tools, and what `plan` finds."""

import json
import subprocess
import sys
from textwrap import dedent

import pytest

from megaflow.agents.messages import FailedEpisode
from megaflow.errors import UserError
from megaflow.tracking.metrics import episode_metrics
from tests.agents.support import (
    DONE,
    END,
    FUNCTIONS,
    LOOP,
    REAL,
    TOOLS,
    TRUTH,
    Player,
    as_batch,
    hermes,
    loop_key,
    observations,
    tool_keys,
    trained,
    write,
)
from tests.data.support import source_of

TWO_TURNS = "a = await self.ask(p); b = await self.ask(p + a + [7])\n"
A, B = f"first{END}", f"second{END}"


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        (TWO_TURNS + "return output(p, a + [7] + b, [0] * 7 + [1] * 7)", [B]),
        (TWO_TURNS + "return output(p, a + [7] + b, [1] * 6 + [0] * 8)", [A]),
        (TWO_TURNS + "return output(p, a + [7] + b, [0, 1, 1] + [0] * 11)", ["ir"]),
        (TWO_TURNS + "return output(p, a + [7] + b, [0] * 14)", [""]),
        (TWO_TURNS + "return output(p + a + [7], b)", [B]),
        (TWO_TURNS + "return output(p, a + [7] + b[:3], [1] * 6 + [0] + [1] * 3)", [A + "sec"]),
        (TWO_TURNS + "return output([1], [1], [0])", [""]),
        ("a = await self.ask(p); b = await self.ask(p)\nreturn output(p, a)", [A]),
        ("a = await self.ask(p); b = await self.ask([5])\nreturn output(p, a + b, [0] * 6 + [1] * 7)", [B]),
        ("a = await self.ask(p)\nreturn output(p, self.tokenizer.encode(' first'))", [A]),
    ],
    ids="first last tokens all in_prompt cut dummy thrown_away other_context tokenised_again".split(),
)
def test_only_what_the_loops_mask_marks_is_trained(tmp_path, body, rows):
    player = Player(loop_key(tmp_path, body))
    outcome = player.play(A, B, agent_name="mine")
    assert [text for text, _ in trained(player, outcome) if text or rows == [""]] == rows


def test_a_reply_that_the_loop_has_thrown_away_is_not_scored(tmp_path):
    player = Player(loop_key(tmp_path, "a = await self.ask(p); await self.ask(p)\nreturn output(p, a)"))
    record = player.play(f"It is 5{END}", f"It is 57{END}", agent_name="mine").record
    assert (record["own_words"], record["text"], record["tokens"]) == ("It is 5", "It is 5", 8)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return output(p, await self.ask(p), [1])", "a 0 or a 1"),
        ("await self.ask(p)\nreturn output([5], [6])", "none"),
    ],
)
def test_a_mask_that_cannot_hold_fails_the_episode(tmp_path, body, words):
    assert words in Player(loop_key(tmp_path, body)).play(A, agent_name="mine").reason


@pytest.mark.parametrize(
    ("scores", "rows", "samples"),
    [((1, 0), [(A, 1), (B, 0)], 2), ((1, None), [(A, 1), (B, None)], 2), ((None, 3), [(A + B, 3)], 1)],
)
def test_each_output_keeps_its_score(tmp_path, scores, rows, samples):
    outputs = f"output(p, a, reward_score={scores[0]}), output(p + a + [7], b, reward_score={scores[1]})"
    player = Player(loop_key(tmp_path, f"{TWO_TURNS}return [{outputs}]"))
    outcome = player.play(A, B, agent_name="mine")
    assert trained(player, outcome) == rows and len(as_batch(outcome).by_episode()) == samples


def test_two_outputs_with_the_same_reply_are_two_samples(tmp_path):
    player = Player(loop_key(tmp_path, "return [output(p, await self.ask(p), reward_score=n) for n in (1, 0)]"))
    assert trained(player, player.play(A, A, agent_name="mine")) == [(A, 1), (A, 0)]


def test_what_a_loop_reports_beside_its_score_becomes_metrics(tmp_path):
    body = """
        metrics = {"tool_calls": 2.5, "compute_score": 0.5, "searches": row["searches"]}
        reported = {"reward_extra_info": {"acc": 0, "style": 0.25}}
        return output(p, await self.ask(p), reward_score=row["score"], metrics=metrics, extra_fields=reported)
    """
    player = Player(loop_key(tmp_path, body))
    scored, unscored = (player.play(A, agent_name="mine", searches=n, score=s) for n, s in [(1, 2), (3, None)])
    assert scored.record["verdict"] == {"score": 2, "acc": 0, "style": 0.25}
    wanted = {"timing_s/agent_loop/tool_calls": 2.5, "timing_s/agent_loop/compute_score": 0.5}
    wanted |= {"agent_loop/searches": 2, "agent_loop/style": 0.25}
    metrics = episode_metrics(as_batch(scored, unscored))
    assert {name: metrics[f"{name}/mean"] for name in wanted} == wanted


_TODAYS_API = """
    messages = list(row["raw_prompt"])
    p = await self.ct_build_initial_tokens(messages, tools=row["schemas"])
    merged, mask, _ = await self.ct_merge_assistant_token(p, a := await self.ask(p), [])
    text, (call,) = await ToolParser.get_tool_parser("hermes", self.tokenizer).extract_tool_calls(a)
    function = {"name": call.name, "arguments": call.arguments}
    calls = [{"function": function, "id": call.tool_call_id}]
    messages.append({"role": "assistant", "content": text, "tool_calls": calls})
    answered = [*messages, {"role": "tool", "content": "High"}]
    merged, mask, _ = await self.ct_merge_context_msg(messages, answered, merged.token_ids, mask, tools=row["schemas"])
    merged, mask, _ = await self.ct_merge_assistant_token(merged.token_ids, await self.ask(merged.token_ids), mask)
    return output(p, merged.token_ids[len(p) :], mask)
"""
_OLDER_API = """
    p = await self.apply_chat_template(row["raw_prompt"], tools=row["schemas"])
    _, (call,) = await ToolParser.get_tool_parser("hermes", self.tokenizer).extract_tool_calls(a := await self.ask(p))
    given = await self.apply_chat_template([{"role": "tool", "content": "High"}], remove_system_prompt=True)
    b = await self.ask(p + a + given)
    return output(p, a + given + b, [1] * len(a) + [0] * len(given) + [1] * len(b))
"""
_AGENT = """
    async def agent(task, model):
        reply = await model.chat(task.messages, task.row["schemas"])
        (call,) = reply.tool_calls
        answer = {"role": "tool", "content": "High", "name": call.name, "tool_call_id": call.id}
        await model.chat([*task.messages, reply.message, answer], task.row["schemas"])
"""


@pytest.mark.parametrize("body", [_TODAYS_API, _OLDER_API], ids=["today's", "older"])
@pytest.mark.parametrize("name", REAL)
def test_a_loop_gets_the_prompts_that_an_agent_function_gets(tmp_path, name, body):
    _, calling, last = REAL[name]
    prompts = []
    for key in loop_key(tmp_path, body), f"rollout.agent.function={write(tmp_path / 'agent.py', _AGENT)}:agent":
        player = Player(key, template=source_of(name), eos="<|base|>")
        outcome = player.play(calling.replace("PORT", "Oslo"), last, agent_name="mine", schemas=TOOLS)
        assert len(outcome.rows) == 1 and outcome.record["counts"]["tool_calls"] == 1 and not outcome.reason
        prompts.append(player.script.prompts)
    assert prompts[0] == prompts[1] and "zq" not in prompts[0][1]


def test_a_secret_that_a_loop_tokenises_itself_does_not_reach_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "planted-4711-value")
    body = """
        ids = await self.ask(p)
        mask = [1] * len(ids)
        for _ in range(2):
            given = self.tokenizer.encode("key planted-4711-value failed")
            reply = await self.ask(p + ids + given)
            ids, mask = ids + given + reply, mask + [0] * len(given) + [1] * len(reply)
        return output(p, ids, mask)
    """
    player = Player(loop_key(tmp_path, body))
    outcome = player.play(A, B, A, agent_name="mine")
    assert "4711" not in "".join(player.script.prompts) and trained(player, outcome) == [(A + B + A, None)]


SUBCLASS = """
    from verl.experimental.agent_loop.agent_loop import register
    from verl.experimental.agent_loop.tool_agent_loop import AgentData, AgentState, ToolAgentLoop
    from verl.tools.base_tool import BaseTool

    @register("mine")
    class Mine(ToolAgentLoop):
        async def _call_tool(self, tool_call, tools_kwargs, agent_data: AgentData):
            response, reward, metrics = await super()._call_tool(tool_call, tools_kwargs, agent_data)
            agent_data.extra_fields.setdefault("called", []).append(tool_call.name)
            assert isinstance(self.tools["check"], BaseTool) and self.tools["check"].config["pay"] == 2
            return response, reward, metrics

        async def _handle_processing_tools_state(self, agent_data):
            state = await super()._handle_processing_tools_state(agent_data)
            return AgentState.TERMINATED if sum(agent_data.tool_rewards) > 2 else state

        async def run(self, sampling_params, **kwargs):
            output = await super().run(sampling_params, **kwargs)
            output.reward_score = sum(output.extra_fields["tool_rewards"])
            return output
"""


def test_a_subclass_of_the_tool_loop_plays_as_the_built_in_loop_does(tmp_path):
    key = f"rollout.agent.agent_loop_config_path={write(tmp_path / 'loop.py', SUBCLASS)}"
    player = Player(key, "data.max_response_length=3000", *tool_keys(tmp_path))
    broken = '<tool_call>{"name": "act", </tool_call>'
    turns = [hermes("act", how="paid") + broken + hermes("act", how="nothing") + END, broken * 2 + END]
    turns += [hermes("fly") + hermes("check", answer="57") + END, DONE]
    built_in = player.play(*turns, extra_info=TRUTH, agent_name="tool_agent")
    prompts = player.script.prompts
    kinds = "ok", "could not be read", "KeyError", "could not be read", "could not be read", "no tool", "True"
    assert all(kind in said for kind, said in zip(kinds, observations(built_in), strict=True))
    mine = player.play(*turns, extra_info=TRUTH, agent_name="mine")
    assert not mine.reason
    assert player.script.prompts == prompts[:3] and trained(player, mine) == [("".join(turns[:3]), 2.5)]
    assert mine.record["counts"] == built_in.record["counts"] == {"tool_calls": 7, "bad_calls": 4, "tool_errors": 1}
    assert sorted(mine.record["extra_info"]["called"]) == ["act", "act", "check", "fly"]


@pytest.mark.parametrize("name", REAL)
def test_the_tool_loop_answers_each_call_under_each_real_template(tmp_path, name):
    tools = """
        from megaflow.extend import function_tool

        @function_tool
        def tide(port: str):
            '''Tides.

            Args:
                port: Where.
            '''
            return f"High at {port}"
    """
    _, calling, last = REAL[name]
    good = calling.replace("PORT", "Oslo")
    broken = calling.replace('PORT"', "Bonn").replace("PORT\n</parameter>", "Bonn").replace("PORT</arg_value>", "Bonn")
    key = f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', tools)}"
    player = Player(key, template=source_of(name), eos="<|base|>", context=9000)
    outcome = player.play(broken, good, broken, last)
    assert not outcome.reason and [said[:12] for said in observations(outcome)][:2] == ["Error: the t", "High at Oslo"]
    assert player.script.prompts[-1].count("could not be read") == 2 == outcome.record["counts"]["bad_calls"]


def test_an_outage_of_a_loops_tool_leaves_the_episode_out_though_the_loop_goes_on(tmp_path):
    source = FUNCTIONS.replace(
        "CALLS.append(how)", "raise __import__('megaflow.errors').errors.InfrastructureError('down')"
    )
    body = """
        a = await self.ask(p)
        try:
            await self.tools[0].call({"how": "a"})
        except Exception:
            return output(p, a, reward_score=0)
    """
    key = loop_key(tmp_path, body)
    constructor = (
        "\n    def __init__(self, *a, tools, **k):\n        super().__init__(*a, **k); self.tools = tools.tools\n"
    )
    (tmp_path / "loop.py").write_text((tmp_path / "loop.py").read_text() + constructor)
    player = Player(key, f"rollout.multi_turn.function_tool_path={write(tmp_path / 'tools.py', source)}")
    outcome = player.play(A, agent_name="mine")
    assert isinstance(outcome, FailedEpisode) and "down" in outcome.reason


def test_a_loop_may_register_a_parser(tmp_path):
    source = """
        from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
        from verl.experimental.agent_loop import ToolAgentLoop, register

        @ToolParser.register("terse")
        class Terse(ToolParser):
            async def extract_tool_calls(self, ids, tools=None):
                is_call = self.tokenizer.decode(ids).startswith("!")
                return "", [FunctionCall(name="act", arguments='{"how": "paid"}')] * is_call

        register("mine")(ToolAgentLoop)
    """
    key = f"rollout.agent.agent_loop_config_path={write(tmp_path / 'loop.py', source)}"
    player = Player(key, "rollout.multi_turn.format=terse", *tool_keys(tmp_path))
    player.play(f"!{END}", DONE, agent_name="mine")
    assert player.script.prompts[1].endswith(f"!{END}\n<|go|>tool\nok{END}\n<|go|>assistant\n")


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("await self.ct_of_tomorrow(p)", "self.ct_of_tomorrow (LOOP, line 16)"),
        ("if p: await super().ct_of_tomorrow(p)", "super().ct_of_tomorrow"),
        ("await self.server_manager.abort(p)", "self.server_manager.abort"),
        ("self.continuous_token_builder.render_delta_token_id()", "render_delta_token_id"),
        ("n = self.rollout_config.trace.backend", "self.rollout_config.trace"),
        ("from verl.utils.model import compute_position_id_with_mask", "verl.utils.model"),
        ("self.mine = 1; return self.mine, self.tokenizer.anything, self.rollout_config.get('trace')", None),
        ("if hasattr(self, 'ct_of_tomorrow'): self.ct_of_tomorrow()", None),
        ("try: import verl.utils.model\nexcept ImportError: pass", None),
        ("if row['traces']: self.rollout_config.trace", None),
        (_TODAYS_API, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_plan_finds_what_a_loop_needs_and_megaflow_lacks(plan, tmp_path, body, fault):
    faults = "\n".join(plan(loop_key(tmp_path, body), agent_name="mine")["faults"])
    assert fault.replace("LOOP", str(tmp_path / "loop.py")) in faults if fault else not faults


def test_plan_makes_each_loop_that_a_row_has(plan, tmp_path):
    source = SUBCLASS + "\n        def __init__(self, *a, **k): super().__init__(*a, **k); k['trainer_config'].sandbox"
    key = f"rollout.agent.agent_loop_config_path={write(tmp_path / 'loop.py', source)}"
    assert not plan(key)["faults"] and "no attribute 'sandbox'" in "\n".join(plan(key, agent_name="mine")["faults"])


def test_files_of_tools_and_loops_are_read_with_omegaconf(tmp_path, monkeypatch):
    monkeypatch.setenv("WIKI", "wiki")
    tool = """
        from verl.tools.base_tool import BaseTool

        class Show(BaseTool):
            async def execute(self, instance_id, parameters, **options):
                return self.config
    """
    config = "{index: '${oc.env:WIKI}', k: '${oc.decode:${oc.env:UNSET_K,3}}', least: 1e-6, shell: '\\${HOME}'}"
    entry = f"class_name: '{write(tmp_path / 'show.py', tool)}:Show', tool_schema: {json.dumps(TOOLS[0])}"
    tools = write(tmp_path / "tools.yaml", f"tools: [{{{entry}, config: {config}}}]")
    constructor = (
        "\n    def __init__(self, *a, search, **k):\n        super().__init__(*a, **k); self.search = search\n"
    )
    body = "return output(p, await self.ask(p), extra_fields={'seen': [self.search.index, self.search.least]})"
    loop = write(tmp_path / "loop.py", LOOP + " " * 8 + body + constructor)
    loops = write(tmp_path / "loops.yaml", f"[{{name: mine, _target_: '{loop}:Mine', search: {config}}}]")
    keys = f"rollout.multi_turn.tool_config_path={tools}", f"rollout.agent.agent_loop_config_path={loops}"
    player = Player(*keys)
    (shown,) = observations(player.play(hermes("tide") + END, DONE))
    assert json.loads(shown) == {"index": "wiki", "k": 3, "least": 1e-6, "shell": "${HOME}"}
    assert player.play(A, agent_name="mine").record["extra_info"]["seen"] == ["wiki", 1e-6]
    monkeypatch.delenv("WIKI")
    with pytest.raises(UserError, match=r"at tools\[0\].config.index.*'WIKI' not found"):
        Player(*keys)


def test_rewards_and_agents_get_the_same_modules_beside_an_installed_verl(tmp_path):
    installed = {
        "__init__.py": "raise ImportError('verl needs a GPU')",
        "utils/__init__.py": "",
        "utils/own.py": "VALUE = 'installed'",
        "utils/reward_score/__init__.py": "",
        "utils/reward_score/gsm8k.py": "def compute_score(*_): return 'installed'\ndef helper(): return 'installed'",
        "tools/__init__.py": "",
        "tools/base_tool.py": "class BaseTool: ...",
    }
    for name, text in installed.items():
        (tmp_path / "site/verl" / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / "site/verl" / name, text)
    both = """
        from verl.tools.base_tool import BaseTool
        from verl.utils import own
        from verl.utils.reward_score import gsm8k

        print("SEEN", BaseTool.__module__.split(".")[0], gsm8k.compute_score("#### 1", "1"), gsm8k.helper(), own.VALUE)
        def compute_score(data_source, solution_str, ground_truth): return 0
        def solve(task, model): ...
    """
    path = write(tmp_path / "both.py", both)
    program = f"""
        import sys
        sys.path.append({str(tmp_path / "site")!r})
        from megaflow.config.load import load_config
        from megaflow.rewards.load import load_reward
        from tests.agents.support import Player

        load_reward(load_config(None, ["reward.custom_reward_function.path={path}"]))
        Player("rollout.agent.function={path}:solve")
    """
    done = subprocess.run([sys.executable, "-c", dedent(program)], capture_output=True, text=True, timeout=120)
    seen = [line for line in done.stdout.splitlines() if line.startswith("SEEN")]
    assert seen == ["SEEN megaflow 1.0 installed installed"] * 2, done.stderr
