"""What `plan` says of agents, and what it refuses."""

import pytest

from tests.agents.support import HERMES
from tests.support.chat import TEMPLATES

TOOLS = "rollout.multi_turn.function_tool_path=tools.py"


def test_the_plan_shows_the_agents_and_the_prompt_with_its_tools(plan):
    verls = "actor_rollout_ref.rollout.multi_turn={enable:true,format:hermes,tokenization_sanity_check_mode:strict}"
    facts = plan(TOOLS, verls, agent_name="single_turn_agent")
    rows = {"tool_agent": 1, "single_turn_agent": 1}
    assert facts["agents"] == {"rows": rows, "tools": ["look"], "format": "hermes", "context": 1024}
    assert not facts["faults"] and "look:Look.:key;" in facts["data"]["first_row"]


def test_an_agent_needs_no_reward_and_its_context_fits_the_micro_batch(plan):
    keys = "rollout.agent.function=agent.py:solve", "actor.ppo_max_token_len_per_gpu=700"
    facts = plan(*keys, data_source="mine", reward_model=None)
    assert not facts["faults"] and facts["agents"]["context"] == 700


@pytest.mark.parametrize(
    ("keys", "changes", "words"),
    [
        (TOOLS, {"template": TEMPLATES["text_only"]}, "does not show tools"),
        (TOOLS, {"template": HERMES.replace("in messages", "in messages if m.role != 'tool'")}, "leaves out"),
        (f"{TOOLS} rollout.multi_turn.format=llama3", {}, "set it to hermes"),
        (TOOLS, {"agent_name": "react"}, "line 2: there is no agent loop 'react'"),
        (TOOLS, {"extra_info": {"tool_selection": ["peek"]}}, "line 2: extra_info.tool_selection names 'peek'"),
        (TOOLS, {"data_source": "mine"}, "no built-in scorer"),
        (f"{TOOLS} rollout.max_model_len=30", {}, "with its tools the prompt has"),
        ("rollout.multi_turn.function_tool_path=agent.py", {}, "no function with @function_tool"),
        ("rollout.multi_turn.enable=true", {}, "needs tools or an agent"),
        ("rollout.agent.default_agent_loop=tool_agent", {}, "tool_agent needs"),
        ("rollout.agent.function=agent.py:lone", {}, "two arguments"),
        ("rollout.agent.function=agent.py", {}, "FILE.py:NAME"),
        ("rollout.agent.environment=agent.py:Half", {}, "`reset` and `step`"),
        ("rollout.agent={function:'agent.py:solve',environment:'agent.py:Half'}", {}, "both set"),
        ("rollout.agent.function=agent.py:solve rollout.max_model_len=2000", {}, "over the model's context"),
        ("rollout.agent.function=agent.py:solve data={max_prompt_length:9,truncation:left}", {}, "cannot cut"),
        ("rollout.agent.functon=agent.py:solve", {}, "rollout.agent.function"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_agents_that_cannot_work_are_refused(plan, keys, changes, words):
    assert words in "\n".join(plan(*keys.split(), **changes)["faults"])
