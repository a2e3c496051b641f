"""Compute a few sequences on each of SGLang's paths, so that the driver can compare the paths' log-probs."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from megaflow.engines.sglang.arguments import sampling_parameters
from megaflow.engines.sglang.prefill import prefill
from megaflow.sampling.messages import Probe, Sampling
from megaflow.sampling.settings import EngineSettings

_SEQUENCES = 8
_MOST_TOKENS = 80  # a prompt then fills a page of the cache, and a chunk of a delta net
_LEAST_TOKENS = 4
_MOST_RESPONSE_TOKENS = 8
_COMMON_TOKENS = range(3, 4096)  # a vocabulary's first are the best trained, after any control tokens


def run_probes(server: Any, settings: EngineSettings, in_schedulers: Callable[..., Any]) -> list[Probe]:
    """Probe each DP group. On a GPU, it does so with the run's graphs and again without any."""
    groups = range(settings.config.data_parallel_size)
    # A pass of more tokens would run without a graph, and leave the graphs unchecked.
    pass_tokens = max(in_schedulers("largest_prefill_graph") or _SEQUENCES * _MOST_TOKENS, _LEAST_TOKENS)

    def in_each_group(work: Callable[[int], Any]) -> list[Any]:
        async def together() -> list[Any]:  # DP groups replay a graph only when all of them have work
            return await asyncio.gather(*map(work, groups))

        return server.loop.run_until_complete(together())

    if settings.device_type != "cuda":
        return in_each_group(lambda group: _probe(server, settings, group, "", pass_tokens))

    with_graphs = in_each_group(lambda group: _probe(server, settings, group, " with graphs", pass_tokens))
    in_schedulers("use_graphs", False)
    try:
        without = in_each_group(lambda group: _probe(server, settings, group, " without graphs", pass_tokens))
        plain = in_each_group(lambda group: _scored(server, with_graphs[group], pass_tokens, first_computed=0))
    finally:
        in_schedulers("use_graphs", True)
    for probe, log_probs in zip(with_graphs, plain, strict=True):
        probe.log_probs["prefill without graphs"] = log_probs
    return with_graphs + without


async def _probe(server: Any, settings: EngineSettings, dp_group: int, manner: str, pass_tokens: int) -> Probe:
    """Sample as a group of a step does, and then compute the same tokens in one pass, with the cache and without."""
    length = min(settings.max_length, _MOST_TOKENS, pass_tokens)
    response_length = min(length // 2, _MOST_RESPONSE_TOKENS)
    prompt_length = length - response_length
    tokens = _COMMON_TOKENS[: settings.model.spec.vocab - _COMMON_TOKENS.start]
    random = np.random.default_rng(list(manner.encode()))  # so that one manner finds nothing of the other in the cache
    prompts = random.choice(tokens, (_SEQUENCES, prompt_length))

    await prefill(server, settings, prompts.tolist(), dp_group)
    sampling = Sampling(response_length)
    replies = await server.async_generate(
        input_ids=prompts.tolist(),
        sampling_params=[
            sampling_parameters(settings, sampling, seed) | {"ignore_eos": True} for seed in range(_SEQUENCES)
        ],
        return_logprob=True,
        routed_dp_rank=dp_group,
    )
    responses = np.array([reply["output_ids"] for reply in replies])
    probe = Probe(dp_group, prompts, responses, {f"decoding{manner}": _log_probs(replies, "output_token_logprobs")})
    probe.log_probs[f"prefill from the cache{manner}"] = await _scored(server, probe, pass_tokens, prompt_length - 1)
    probe.log_probs[f"prefill{manner}"] = await _scored(server, probe, pass_tokens, first_computed=0)
    return probe


async def _scored(server: Any, probe: Probe, pass_tokens: int, first_computed: int) -> np.ndarray:
    """Return the responses' log-probs. SGLang takes from its cache only tokens whose log-probs are not asked for."""
    sequences = np.hstack([probe.prompts, probe.responses])
    replies = []
    for together in itertools.batched(sequences.tolist(), pass_tokens // sequences.shape[1]):
        replies += await server.async_generate(
            input_ids=list(together),
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=first_computed,
            routed_dp_rank=probe.dp_group,
        )
    return _log_probs(replies, "input_token_logprobs")[:, -probe.responses.shape[1] :]


def _log_probs(replies: list[dict[str, Any]], name: str) -> np.ndarray:
    return np.array([[log_prob for log_prob, _, _ in reply["meta_info"][name]] for reply in replies], np.float32)
