"""Requests that arrive together each compute their whole prompt. So what they share goes into the cache first."""

from functools import partial
from typing import Any

import numpy as np

from megaflow.data.prefixes import common_length
from megaflow.engines.sglang.settings import EngineSettings
from megaflow.internals.sglang import cache_capacity

_TOKENS_WORTH_A_PASS = 64  # a further pass reads all the weights, which takes as long as computing dozens of tokens


async def prefill(server: Any, settings: EngineSettings, prompts: list[list[int]]) -> None:
    """Put prompts that have several samples in the cache, if they fit. Their common opening goes first."""
    if settings.model.spec.delta is not None:
        # A recurrent state is kept only where a request ended, and each sample computes its prompt's last token.
        prompts = [prompt[:-1] for prompt in prompts if len(prompt) > 1]
    if not prompts or sum(map(len, prompts)) > cache_capacity(server) // 2:
        return
    cache = partial(server.async_generate, sampling_params={"max_new_tokens": 0})
    opening = _common_opening(prompts)
    has_one_cache = settings.config.data_parallel_size == 1
    if has_one_cache and len(opening) * (len(prompts) - 1) >= _TOKENS_WORTH_A_PASS:
        await cache(input_ids=[opening])
    await cache(input_ids=prompts)


def _common_opening(prompts: list[list[int]]) -> list[int]:
    """Return what all the prompts begin with, such as a system prompt or the descriptions of tools."""
    first = min(prompts)
    last = max(prompts)  # all the others sort between these two
    return first[: common_length(np.array(first), np.array(last))]
