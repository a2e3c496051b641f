"""Requests that arrive together each compute their whole prompt. So what they share goes into the cache first."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from megaflow.internals.sglang import cache_capacity
from megaflow.packing.prefixes import common_length
from megaflow.sampling.settings import EngineSettings

_TOKENS_WORTH_A_PASS = 64  # a further pass reads all the weights, which takes as long as computing dozens of tokens


def shared_prompts(prompts: Iterable[list[int]]) -> list[list[int]]:
    """Return the prompts that occur more than once."""
    counts = Counter(map(tuple, prompts))
    return [list(prompt) for prompt, count in counts.items() if count > 1]


async def prefill(server: Any, settings: EngineSettings, prompts: list[list[int]], dp_group: int) -> None:
    """Put prompts in a DP group's cache, if they fit. Their common opening goes first."""
    if settings.model.spec.delta is not None:
        # A recurrent state is kept only where a request ended, and each sample computes its prompt's last token.
        prompts = [prompt[:-1] for prompt in prompts if len(prompt) > 1]
    if not prompts or sum(map(len, prompts)) > cache_capacity(server) // 2:
        return
    cache = partial(server.async_generate, sampling_params={"max_new_tokens": 0}, routed_dp_rank=dp_group)
    opening = _common_opening(prompts)
    if len(opening) * (len(prompts) - 1) >= _TOKENS_WORTH_A_PASS:
        await cache(input_ids=[opening])
    await cache(input_ids=prompts)


def _common_opening(prompts: list[list[int]]) -> list[int]:
    """Return what all the prompts begin with, such as a system prompt or the descriptions of tools."""
    first = min(prompts)
    last = max(prompts)  # all the others sort between these two
    return first[: common_length(np.array(first), np.array(last))]
