"""The requests that a replica is sampling, from when they begin until their responses are handed out."""

import asyncio
import itertools
import queue
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from megaflow.engines.sglang.arguments import sampling_parameters
from megaflow.engines.sglang.dp_attention import Dealer
from megaflow.engines.sglang.prefill import prefill, shared_prompts
from megaflow.engines.sglang.routes import read_routes
from megaflow.sampling.direct import Caller, DirectLoad
from megaflow.sampling.messages import Request, Response
from megaflow.sampling.settings import EngineSettings

_POLL_S = 0.1
_QUIET_POLL_S = 0.5


class _Open(NamedTuple):
    number: int
    request: Request
    caller: Caller | None  # to which its response is sent. Without one, `finished` hands it out


class Requests:
    """Sends requests to a running SGLang engine, and collects their responses."""

    def __init__(self, server: Any, settings: EngineSettings) -> None:
        self._server = server
        self._settings = settings
        self._dealer = Dealer(settings.config.data_parallel_size)
        self._ids = (f"{number:016x}" for number in itertools.count())  # of one length, as SGLang aborts by prefix
        self._open: dict[str, _Open] = {}  # by SGLang's ids, until their responses are handed out
        self._awaited: set[str] = set()  # those of them that have no caller
        self._unstarted: list[str] = []
        self._is_held = False
        self._outcomes: queue.SimpleQueue[tuple[str, dict[str, Any]] | Exception] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._last_news = time.monotonic()  # of a request or a response
        self._undelivered: dict[Caller, dict[int, Response]] = {}
        self._delivered = 0
        self._dismissed: set[str] = set()

    def begin(self, requests: dict[int, Request], caller: Caller | None = None) -> None:
        """Start sampling, beside whatever is running. Each response comes back under its request's number."""
        self._last_news = time.monotonic()
        if caller is None or caller.name not in self._dismissed:
            self._add(_Open(number, request, caller) for number, request in requests.items())

    def hold(self, is_held: bool) -> None:
        """Keep new requests from SGLang while it stands still, since it could not abort those."""
        self._is_held = is_held
        self._add(())

    def restart(self) -> None:
        """Begin the open requests again, without the tokens that they have so far."""
        self._add(self._abort(list(self._open)))

    def abort(self, numbers: set[int], caller_name: str | None = None) -> None:
        """Stop sampling these requests of one caller's. No response to them is handed out."""
        self._abort([id_ for id_, each in self._of_caller(caller_name) if each.number in numbers])

    def dismiss(self, caller_name: str) -> None:
        """Abort all requests of a caller that is lost, and any that are still on their way."""
        self._dismissed.add(caller_name)
        self._abort([id_ for id_, _ in self._of_caller(caller_name)])

    def direct_load(self) -> DirectLoad:
        if self._failure:
            raise self._failure
        return DirectLoad(len(self._open) - len(self._awaited), self._delivered)

    def finished(self) -> dict[int, Response]:
        """Return the responses since the last call. It waits only briefly, so that further requests can be sent.

        Each call costs the driver time. So where no request is expected, it waits longer once nothing has happened.
        """
        responses: dict[int, Response] = {}
        began = time.monotonic()
        quiet = began - self._last_news if self._settings.samples_undisturbed else 0
        end = began + min(max(quiet, _POLL_S), _QUIET_POLL_S)
        while self._awaited:
            try:
                outcome = self._outcomes.get(timeout=max(end - time.monotonic(), 0))
            except queue.Empty:
                break
            if isinstance(outcome, Exception):
                raise outcome
            self._last_news = time.monotonic()
            end = min(end, self._last_news + _POLL_S)
            id_, facts = outcome
            if id_ in self._awaited:
                self._awaited.remove(id_)
                number, request, _ = self._open.pop(id_)
                responses[number] = _scored(facts) if request.scored_tokens else self._sampled(request, facts)
        return responses

    def _add(self, requests: Iterable[_Open]) -> None:
        for each in requests:
            id_ = next(self._ids)
            self._open[id_] = each
            self._unstarted.append(id_)
            if each.caller is None:
                self._awaited.add(id_)
        if self._is_held:
            return
        by_dp_group: dict[int, dict[str, Request]] = defaultdict(dict)
        for id_ in filter(self._open.__contains__, self._unstarted):
            request = self._open[id_].request
            if request.scored_tokens:
                self._server.loop.submit(self._score(id_, request))
            else:
                by_dp_group[self._dealer.group_of(request)][id_] = request
        self._unstarted = []
        for dp_group, own in by_dp_group.items():
            self._server.loop.submit(self._sample(own, dp_group))

    def _of_caller(self, name: str | None) -> list[tuple[str, _Open]]:
        return [(id_, each) for id_, each in self._open.copy().items() if (each.caller and each.caller.name) == name]

    def _abort(self, ids: list[str]) -> list[_Open]:
        """Abort requests, and return those that were still open."""

        async def abort() -> list[_Open]:
            still_open = [id_ for id_ in ids if id_ in self._open]
            for id_ in still_open:
                self._server.tokenizer_manager.abort_request(id_)
            return [self._open.pop(id_) for id_ in still_open]

        self._awaited.difference_update(ids)
        return self._server.loop.run_until_complete(abort())

    def _on_finished(self, id_: str, facts: dict[str, Any]) -> None:
        """Queue a response for `finished`, or send it to its caller with the others that have ended in this pass."""
        each = self._open.get(id_)
        if each is None or each.caller is None:
            self._outcomes.put((id_, facts))
            return
        if not self._undelivered:
            asyncio.get_running_loop().call_soon(self._deliver)
        self._undelivered.setdefault(each.caller, {})[each.number] = self._sampled(each.request, facts)
        del self._open[id_]

    def _deliver(self) -> None:
        while self._undelivered:
            caller, responses = self._undelivered.popitem()
            caller.deliver(responses)
            self._delivered += len(responses)

    def _sampled(self, request: Request, facts: dict[str, Any]) -> Response:
        response = _response(facts, sampling_parameters(self._settings, request.sampling))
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
            self._failure = error
            self._outcomes.put(error)

    async def _generate(
        self, requests: dict[str, Request], prompts: dict[str, list[int]], first_route: int | None, dp_group: int
    ) -> None:
        ids = [id_ for id_ in requests if id_ in self._open]  # some may have been aborted meanwhile
        if not ids:
            return
        # One request a sample: with a seed, SGLang's own `n` gives n copies of the same one.
        parameters = [sampling_parameters(self._settings, requests[id_].sampling, requests[id_].seed) for id_ in ids]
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
                self._on_finished(ids[reply["index"]], reply["meta_info"])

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
