"""The shipped agents, each in a worker's runner."""

import re
from pathlib import Path

import pytest

from tests.agents.support import END, Player, hermes

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def calculator():
    return Player(f"rollout.multi_turn.function_tool_path={ROOT}/examples/agents/calculator.py")


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("(48 + 24) / 3", "24"),
        (" 0.1 + 0.2", "0.3"),
        ("-7 * 2", "-14"),
        (12, "12"),
        ("1 / 0", "Error: it cannot be worked out"),
        ("2 ** 8", "Error: only numbers"),
        ("len('abc')", "Error: only numbers"),
    ],
)
def test_the_calculator_does_sums_and_nothing_else(calculator, expression, said):
    episode = calculator.play(hermes("calculate", expression=expression) + END, f"Done.{END}")
    reply = episode.record["extra_info"]["messages"][2]["content"]
    assert reply.startswith(said) if said.startswith("Error") else reply == said


def test_both_calls_of_the_harness_are_recorded():
    player = Player(f"rollout.agent.function={ROOT}/examples/agents/harness.py:solve")
    episode = player.play(f"It is 56.{END}", f"It is 57.{END}")
    assert [player.tokenizer.decode(row.response) for row in episode.rows] == [f"It is 56.{END}", f"It is 57.{END}"]
    assert "A first attempt ended: It is 56." in player.script.prompts[1]


def test_the_docs_show_the_recipes_own_agent():
    shown = re.search(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)[1]
    assert shown in (ROOT / "configs/lookup_agent.py").read_text()
