"""The agent in the `quickstart_agent` recipe."""

import random
import re
from typing import Any


def lookup(word: str, seed: int) -> str:
    """Return a word's code, which is new for each seed and so cannot be learned."""
    return str(random.Random(f"{seed} {word}").randint(10, 99))


async def solve(task: Any, model: Any) -> float:
    asking = await model.chat(task.messages, max_tokens=12)
    call = re.fullmatch(r"lookup\((\w+)\)", asking.text.strip())
    if call is None:
        return 0.0
    found = {"role": "user", "content": lookup(call[1], task.seed)}
    answer = await model.chat([*task.messages, asking.message, found], max_tokens=12)
    return float(re.findall(r"\d+", answer.text) == [lookup(task.extra_info["word"], task.seed)])
