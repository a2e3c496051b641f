"""The agents and the environment that `episodes.py` and `asynchrony.py` measure."""

import asyncio
import random
import time
from typing import Any

TURNS = 8
TURN_TOKENS = 16
_KEPT_CHARACTERS = 12
_NUMBERS_OBSERVED = 8


async def forgetful(task: Any, model: Any) -> float:
    """Keep only the end of each turn in the history, as a template does that deletes reasoning."""
    messages = task.messages
    for _ in range(TURNS):
        reply = await model.chat(messages, max_tokens=TURN_TOKENS)
        draws = random.Random(reply.text + model.api_key)  # so that no two episodes share an observation
        observation = " ".join(str(draws.randint(10, 99)) for _ in range(_NUMBERS_OBSERVED))
        messages += [
            {"role": "assistant", "content": "..." + reply.text[-_KEPT_CHARACTERS:]},
            {"role": "user", "content": observation},
        ]
    return draws.random()


class SlowTool:
    """Its one step blocks for as long as the row says."""

    def reset(self, task: Any) -> None:
        self._wait_s = task.extra_info["wait_s"]

    def step(self, action: str) -> tuple[str, float, bool]:
        time.sleep(self._wait_s)
        return "", 1.0, True


async def some_wait(task: Any, model: Any) -> float:
    """Take two short turns. In between, the tool takes as long as the row says."""
    first = await model.chat(task.messages, max_tokens=TURN_TOKENS)
    await asyncio.sleep(task.extra_info["wait_s"])
    observed = [*task.messages, first.message, {"role": "user", "content": "42"}]
    second = await model.chat(observed, max_tokens=TURN_TOKENS)
    return len(second.text) % 2


async def long_tailed(task: Any, model: Any) -> float:
    """Sample once, for as many tokens as the row says."""
    reply = await model.chat(task.messages, max_tokens=task.extra_info["tokens"])
    return len(reply.text) % 2
