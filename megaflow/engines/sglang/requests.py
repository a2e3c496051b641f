"""The requests that a replica is sampling, from when they begin until their responses are handed out."""

import asyncio
import itertools
import queue
import time
from collections import defaultdict
from typing import Any

import numpy as np

from megaflow.engines.sglang.dp_attention import Dealer
from megaflow.engines.sglang.messages import Request, Response
from megaflow.engines.sglang.prefill import prefill, shared_prompts
from megaflow.engines.sglang.routes import read_routes
from megaflow.engines.sglang.settings import EngineSettings

_POLL_S = 0.1
_QUIET_POLL_S = 0.5


class Requests:
    """Sends requests to a running SGLang engine, and collects their responses."""

    def __init__(self, server: Any, settings: EngineSettings) -> None:
        self._server = server
        self._settings = settings
        self._dealer = Dealer(settings.config.data_parallel_size)
        # By SGLang's ids: requests with their numbers until they are handed out, and its facts of finished ones.
        self._open: dict[str, tuple[int, Request]] = {}
        self._outcomes: queue.SimpleQueue[tuple[str, dict[str, Any]] | Exception] = queue.SimpleQueue()
        self._last_news = time.monotonic()  # of a request or a response
        self._ids = (f"{number:016x}" for number in itertools.count())  # of one length, as SGLang aborts by prefix

    def begin(self, requests: dict[int, Request]) -> None:
        """Start sampling, beside whatever is running. `finished` hands out each response under its request's number."""
        self._last_news = time.monotonic()
        by_dp_group: dict[int, dict[str, Request]] = defaultdict(dict)
        for number, request in requests.items():
            id_ = next(self._ids)
            self._open[id_] = number, request
            if request.scored_tokens:
                self._server.loop.submit(self._score(id_, request))
            else:
                by_dp_group[self._dealer.group_of(request)][id_] = request
        for dp_group, own in by_dp_group.items():
            self._server.loop.submit(self._sample(own, dp_group))

    def restart(self) -> None:
        """Begin the open requests again, without the tokens that they have so far."""
        if interrupted := dict(self._open.values()):
            self.abort(set(interrupted))
            self.begin(interrupted)

    def abort(self, numbers: set[int]) -> None:
        """Stop sampling these requests. No response to them is handed out."""
        ids = [id_ for id_, (number, _) in self._open.items() if number in numbers]
        for id_ in ids:
            del self._open[id_]

        async def abort() -> None:
            for id_ in ids:
                self._server.tokenizer_manager.abort_request(id_)

        self._server.loop.run_until_complete(abort())

    def finished(self) -> dict[int, Response]:
        """Return the responses since the last call. It waits only briefly, so that further requests can be sent.

        Each call costs the driver time. So where no request is expected, it waits longer once nothing has happened.
        """
        responses: dict[int, Response] = {}
        began = time.monotonic()
        quiet = began - self._last_news if self._settings.samples_undisturbed else 0
        end = began + min(max(quiet, _POLL_S), _QUIET_POLL_S)
        while self._open:
            try:
                outcome = self._outcomes.get(timeout=max(end - time.monotonic(), 0))
            except queue.Empty:
                break
            if isinstance(outcome, Exception):
                raise outcome
            self._last_news = time.monotonic()
            end = min(end, self._last_news + _POLL_S)
            id_, facts = outcome
            if id_ in self._open:
                number, request = self._open.pop(id_)
                responses[number] = _scored(facts) if request.scored_tokens else self._sampled(request, facts)
        return responses

    def _sampled(self, request: Request, facts: dict[str, Any]) -> Response:
        response = _response(facts, self._settings.sampling_parameters(request.sampling))
        if not self._wants_routes(request):
            return response
        tokens = len(request.prompt) + len(response.tokens) - 1 - request.known_routes
        return response._replace(routes=read_routes(facts, self._settings.model.spec, tokens))

    def _wants_routes(self, request: Request) -> bool:
        return bool(self._settings.config.enable_rollout_routing_replay) and request.sampling.is_for_training

    async def _sample(self, requests: dict[str, Request], dp_group: int) -> None:
        try:
            prompts = {id_: request.prompt.tolist() for id_, request in requests.items()}
            await prefill(self._server, self._settings, shared_prompts(prompts.values()), dp_group)
            # One call of SGLang's asks for the same routes of all its requests.
            calls: dict[int | None, dict[str, Request]] = defaultdict(dict)
            for id_, request in requests.items():
                calls[request.known_routes if self._wants_routes(request) else None][id_] = request
            await asyncio.gather(*(self._generate(alike, prompts, start, dp_group) for start, alike in calls.items()))
        except Exception as error:
            self._outcomes.put(error)

    async def _generate(
        self, requests: dict[str, Request], prompts: dict[str, list[int]], first_route: int | None, dp_group: int
    ) -> None:
        ids = [id_ for id_ in requests if id_ in self._open]  # some may have been aborted meanwhile
        if not ids:
            return
        # One request a sample: with a seed, SGLang's own `n` gives n copies of the same one.
        parameters = [self._settings.sampling_parameters(requests[id_].sampling, requests[id_].seed) for id_ in ids]
        replies = await self._server.async_generate(
            rid=ids,
            input_ids=[prompts[id_] for id_ in ids],
            sampling_params=parameters,
            return_logprob=True,
            return_routed_experts=first_route is not None,
            routed_experts_start_len=first_route or 0,
            routed_dp_rank=dp_group,
            stream=True,
        )
        async for reply in replies:
            if reply["meta_info"]["finish_reason"]:
                self._outcomes.put((ids[reply["index"]], reply["meta_info"]))

    async def _score(self, id_: str, request: Request) -> None:
        try:
            reply = await self._server.async_generate(
                rid=id_,
                input_ids=request.prompt.tolist(),
                sampling_params={"max_new_tokens": 0},
                return_logprob=True,
                logprob_start_len=len(request.prompt) - request.scored_tokens - 1,
            )
            self._outcomes.put((id_, reply["meta_info"]))
        except Exception as error:
            if id_ in self._open:  # and so was not aborted
                self._outcomes.put(error)


def _response(facts: dict[str, Any], parameters: dict[str, Any]) -> Response:
    reason = facts["finish_reason"]
    if reason["type"] == "abort" or isinstance(reason.get("matched"), str):
        raise RuntimeError(f"SGLang gave up on a request: {reason}")
    log_probs, tokens, _ = zip(*facts["output_token_logprobs"], strict=True)
    if reason["type"] == "length" and len(tokens) < parameters["max_new_tokens"]:
        raise RuntimeError(
            f"SGLang ended a response at {len(tokens)} tokens, where {parameters['max_new_tokens']} were allowed. "
            "Its cache may be too small for the sequence, or SGLANG_MAX_NEW_TOKENS_LIMIT may be set"
        )
    is_at_stop_string = "custom_params" in parameters and reason["type"] == "stop"
    first, *later = facts["weight_versions"]
    return Response(
        tokens=np.array(tokens, np.int32),
        log_probs=np.array(log_probs, np.float32),
        # By the token, since SGLang says "length" also of a response that ends itself right at the limit.
        is_truncated=tokens[-1] not in parameters["stop_token_ids"] and not is_at_stop_string,
        cached_tokens=facts["cached_tokens"],
        weights_version=int(first["version"]),
        later_versions=tuple((span["start"], int(span["version"])) for span in later),
    )


def _scored(facts: dict[str, Any]) -> Response:
    log_probs, tokens, _ = zip(*facts["input_token_logprobs"][1:], strict=True)  # the first has no log-prob
    version = int(facts["weight_version"])
    return Response(np.array(tokens, np.int32), np.array(log_probs, np.float32), False, facts["cached_tokens"], version)
