"""One SGLang replica, or the part of one that is on this node."""

import asyncio
import itertools
import os
import queue
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import torch

from megaflow.batch import Batch, Ragged
from megaflow.config.schema.rollout import KEEP_CACHE, RESTART
from megaflow.cpu.process import use_cores
from megaflow.cpu.sglang import ATTENTION_BACKEND, prepare_sglang, share_the_lone_group
from megaflow.engines.sglang.cuda import keep_head_batch_invariant, prepare_cuda, prepare_import
from megaflow.engines.sglang.dp_attention import prepare_dp_attention
from megaflow.engines.sglang.event_loop import RunningLoop
from megaflow.engines.sglang.loader import Loader, encode_call
from megaflow.engines.sglang.messages import Request, Response
from megaflow.engines.sglang.models.supported import prepare_family
from megaflow.engines.sglang.pausing import keep_versions_apart, sleep_while_paused
from megaflow.engines.sglang.prefill import prefill
from megaflow.engines.sglang.routes import prepare_scheduler_for_routes, read_routes
from megaflow.engines.sglang.settings import EngineSettings, Sampling
from megaflow.engines.sglang.stop_strings import STOP_PARAMETER
from megaflow.models.overrides import link_with_config
from megaflow.weights.handover import Handle

os.environ.update(
    SGLANG_EXTERNAL_MODEL_PACKAGE="megaflow.engines.sglang.models",
    SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN="1",  # megaflow checks the lengths itself, RoPE scaling included
    SGLANG_USE_MESSAGE_QUEUE_BROADCASTER="0",  # its files would stay in /dev/shm
    SGLANG_BLOCK_NONZERO_RANK_CHILDREN="0",
    SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK="0",  # pipeline stages leave different amounts on the devices they share
)
if torch.cuda.is_available():
    prepare_import()
else:
    prepare_sglang()

from sglang.srt.entrypoints.engine import Engine as SGLangEngine
from sglang.srt.managers import detokenizer_manager, io_struct, load_snapshot, scheduler

_POLL_S = 0.1
_QUIET_POLL_S = 0.5
_AT_SYNC_VARIABLE = "MEGAFLOW_AT_SYNC"


class ReplicaPlace(NamedTuple):
    """This node's place in its replica."""

    replica: int
    node: int
    nodes: int
    first_device: int
    host: str
    rendezvous: str
    threads: int


def _run_scheduler(server_args: Any, *arguments: Any, **options: Any) -> None:
    prepare_family(os.environ["MEGAFLOW_FAMILY"])
    loader = Loader()
    scheduler.Scheduler.megaflow_load = lambda self, call: loader.handle(self, call)
    sleep_while_paused()
    if os.environ[_AT_SYNC_VARIABLE] == KEEP_CACHE:
        keep_versions_apart()
    if server_args.enable_return_routed_experts:
        prepare_scheduler_for_routes()
    if not torch.cuda.is_available():
        use_cores(int(os.environ["MEGAFLOW_THREADS"]))
        share_the_lone_group()
    elif server_args.enable_deterministic_inference:
        keep_head_batch_invariant()
    scheduler.run_scheduler_process(server_args, *arguments, **options)


def _run_detokenizer(*arguments: Any) -> None:
    """Being of this module, it makes a spawned process import SGLang in the same way."""
    detokenizer_manager.run_detokenizer_process(*arguments)


class _Server(SGLangEngine):
    run_scheduler_process_func = staticmethod(_run_scheduler)
    run_detokenizer_process_func = staticmethod(_run_detokenizer)


class Replica:
    """This node's part of one SGLang replica: it samples responses, and takes new weights."""

    def __init__(self, settings: EngineSettings, place: ReplicaPlace) -> None:
        self._settings = settings
        self._is_updating = False
        self._released: set[str] = set()
        self._weights_version = 0
        self._is_paused = False
        # By SGLang's ids: requests with their numbers until they are handed out, and its facts of finished ones.
        self._open: dict[str, tuple[int, Request]] = {}
        self._outcomes: queue.SimpleQueue[tuple[str, dict[str, Any]] | Exception] = queue.SimpleQueue()
        self._last_news = time.monotonic()  # of a request or a response
        self._ids = (f"{number:016x}" for number in itertools.count())  # of one length, as SGLang aborts by prefix
        os.environ[_AT_SYNC_VARIABLE] = settings.config.at_sync
        os.environ.update(
            MEGAFLOW_FAMILY=settings.model.spec.family,
            MEGAFLOW_THREADS=str(place.threads),
            SGLANG_HOST_IP=place.host,  # or it asks a public DNS server for the way out
            SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=place.rendezvous,
        )
        if (store := urlsplit(place.rendezvous)).hostname:  # it is listening already, so the first rank only joins it
            os.environ.update(
                TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR=store.hostname, MASTER_PORT=str(store.port)
            )
        arguments: dict[str, Any] = {
            "random_seed": hash((settings.seed, settings.first_step, place.replica)) % 2**31,
            "nnodes": place.nodes,
            "node_rank": place.node,
            "enable_return_routed_experts": bool(settings.config.enable_rollout_routing_replay),
        }
        if settings.device_type == "cuda":
            prepare_cuda(bool(settings.config.free_cache_engine))
            arguments["base_gpu_id"] = place.first_device
        else:
            arguments["attention_backend"] = ATTENTION_BACKEND
        prepare_family(settings.model.spec.family)
        if settings.config.data_parallel_size > 1:
            prepare_dp_attention()
        arguments |= settings.arguments() | {"weight_version": str(self._weights_version)}
        if settings.model.config_changes:  # as a file, from which SGLang derives its further settings
            self._view = tempfile.TemporaryDirectory(prefix="megaflow-model-")
            link_with_config(settings.model.folder, settings.model.config(), Path(self._view.name))
            arguments["model_path"] = self._view.name
        self.server = _Server(**arguments)
        self.server.loop = RunningLoop("sglang")
        # The schedulers have this file of load figures open by now, and nothing else would ever remove it.
        Path(load_snapshot.shm_path_for(self.server.port_args.instance_id)).unlink(missing_ok=True)

    def warm_up(self) -> None:
        """Sample once in each of the run's ways, so that their kernels compile now and not in the middle of a step."""
        for sampling in self._settings.warm_up_samplings():
            self.server.generate(input_ids=[[0, 0]], sampling_params=self._parameters(sampling), return_logprob=True)

    def check_routes(self) -> None:
        """Sample once, and fail unless the tokens' experts come back. It needs the model's real weights."""
        prompt = [0, 1, 2]
        parameters = self._parameters(Sampling(2, temperature=0))
        reply = self.server.generate(input_ids=prompt, sampling_params=parameters, return_routed_experts=True)
        read_routes(reply["meta_info"], self._settings.model.spec, len(prompt) + len(reply["output_ids"]) - 1)

    def shutdown(self) -> None:
        self.server.loop.stop()
        self.server.shutdown()

    def begin(self, requests: dict[int, Request]) -> None:
        """Start sampling, beside whatever is running. `finished` hands out each response under its request's number."""
        self._last_news = time.monotonic()
        ids = [next(self._ids) for _ in requests]
        self._open |= zip(ids, requests.items(), strict=True)
        to_sample = {}
        for id_, request in zip(ids, requests.values(), strict=True):
            if request.scored_tokens:
                self.server.loop.submit(self._score(id_, request))
            else:
                to_sample[id_] = request
        self.server.loop.submit(self._sample(to_sample))

    def abort(self, numbers: set[int]) -> None:
        """Stop sampling these requests. No response to them is handed out."""
        ids = [id_ for id_, (number, _) in self._open.items() if number in numbers]
        for id_ in ids:
            del self._open[id_]

        async def abort() -> None:
            for id_ in ids:
                self.server.tokenizer_manager.abort_request(id_)

        self.server.loop.run_until_complete(abort())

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
        response = _response(facts, self._parameters(request.sampling))
        if not self._wants_routes(request):
            return response
        tokens = len(request.prompt) + len(response.tokens) - 1 - request.known_routes
        return response._replace(routes=read_routes(facts, self._settings.model.spec, tokens))

    def _wants_routes(self, request: Request) -> bool:
        return bool(self._settings.config.enable_rollout_routing_replay) and request.sampling.is_for_training

    async def _sample(self, requests: dict[str, Request]) -> None:
        try:
            prompts = {id_: request.prompt.tolist() for id_, request in requests.items()}
            counts = Counter(map(tuple, prompts.values()))
            shared = [list(prompt) for prompt, count in counts.items() if count > 1]
            await prefill(self.server, self._settings, shared)
            # One call of SGLang's asks for the same routes of all its requests.
            calls: dict[int | None, dict[str, Request]] = defaultdict(dict)
            for id_, request in requests.items():
                calls[request.known_routes if self._wants_routes(request) else None][id_] = request
            await asyncio.gather(*(self._generate(alike, prompts, start) for start, alike in calls.items()))
        except Exception as error:
            self._outcomes.put(error)

    async def _generate(
        self, requests: dict[str, Request], prompts: dict[str, list[int]], first_route: int | None
    ) -> None:
        ids = [id_ for id_ in requests if id_ in self._open]  # some may have been aborted meanwhile
        if not ids:
            return
        # One request a sample: with a seed, SGLang's own `n` gives n copies of the same one.
        parameters = [self._parameters(requests[id_].sampling) | {"sampling_seed": requests[id_].seed} for id_ in ids]
        replies = await self.server.async_generate(
            rid=ids,
            input_ids=[prompts[id_] for id_ in ids],
            sampling_params=parameters,
            return_logprob=True,
            return_routed_experts=first_route is not None,
            routed_experts_start_len=first_route or 0,
            stream=True,
        )
        async for reply in replies:
            if reply["meta_info"]["finish_reason"]:
                self._outcomes.put((ids[reply["index"]], reply["meta_info"]))

    async def _score(self, id_: str, request: Request) -> None:
        try:
            reply = await self.server.async_generate(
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

    def log_probs(self, batch: Batch) -> Batch:
        """Return the log-probs of the given responses' tokens, at no temperature, as `rollout_log_probs`."""
        prompts = batch["prompts"].tolist()
        responses = batch["responses"].tolist()
        replies = []
        if prompts:
            replies = self.server.generate(
                input_ids=[prompt + response for prompt, response in zip(prompts, responses, strict=True)],
                sampling_params={"max_new_tokens": 0},
                return_logprob=True,
                logprob_start_len=[len(prompt) - 1 for prompt in prompts],  # the first token given has no log-prob
            )
        rows = [[log_prob for log_prob, _, _ in reply["meta_info"]["input_token_logprobs"][1:]] for reply in replies]
        return Batch(rollout_log_probs=Ragged.of(rows, torch.float32))

    def in_schedulers(self, method: str, *arguments: Any) -> None:
        """Call a method of `Loader` on every TP rank."""
        rpc = asyncio.to_thread(self.server.collective_rpc, "megaflow_load", call=encode_call(method, *arguments))
        self.server.loop.run_until_complete(rpc)  # this thread stays free for the signal of a scheduler's death

    def begin_update(self, handles: list[Handle | None]) -> None:
        if not self._is_updating:  # a failed sync leaves SGLang's session open
            _require(*self.server.begin_weight_update())
            self._is_updating = True
        self.in_schedulers("begin", handles)

    def end_update(self, version: int) -> None:
        self.in_schedulers("end")
        _require(*self.server.end_weight_update())
        self._is_updating = False
        is_flushed = self.server.flush_cache().success
        _require(is_flushed or self._keeps_cache, "it refused to flush its prefix cache, which holds old weights' keys")
        if version != self._weights_version:
            self._weights_version = version
            change = io_struct.UpdateWeightVersionReqInput(new_version=str(version), abort_all_requests=False)
            self.server.loop.run_until_complete(self.server.tokenizer_manager.update_weight_version(change))
            if self._settings.config.at_sync == RESTART and self._open:
                interrupted = dict(self._open.values())
                self.abort(set(interrupted))
                self.begin(interrupted)

    def pause(self) -> None:
        """Stop sampling until `resume`. Open requests keep their tokens, and lose their cache unless a key keeps it."""
        if not self._is_paused:
            self._is_paused = True
            pause = io_struct.PauseGenerationReqInput(mode="in_place" if self._keeps_cache else "retract")
            self.server.loop.run_until_complete(self.server.tokenizer_manager.pause_generation(pause))
            self.in_schedulers("answer")  # so that a hung one is found now, and not in the middle of a transfer

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            go_on = io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
            self.server.loop.run_until_complete(self.server.tokenizer_manager.continue_generation(go_on))

    @property
    def _keeps_cache(self) -> bool:
        return self._is_paused and self._settings.config.at_sync == KEEP_CACHE

    def reside(self, weights: bool, cache: bool) -> None:
        """Released weights come back empty, for a sync to fill, unless the replica has read them from files."""
        away = {tag for tag, stays in {"weights": weights, "kv_cache": cache}.items() if not stays}
        if away - self._released:
            self.server.release_memory_occupation(sorted(away - self._released))
        if self._released - away:
            self.server.resume_memory_occupation(sorted(self._released - away))
        self._released = away

    def _parameters(self, sampling: Sampling) -> dict[str, Any]:
        """Spell out every sampling parameter, so that no generation_config.json can make samples off-policy."""
        stop_strings = {"custom_params": {STOP_PARAMETER: list(sampling.stop)}} if sampling.stop else {}
        return stop_strings | {
            "max_new_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "stream_interval": sampling.max_tokens + 1,  # only whole responses are wanted
            "stop_token_ids": [*self._settings.stop_tokens, *sampling.stop_tokens],
        }


def _response(facts: dict[str, Any], parameters: dict[str, Any]) -> Response:
    reason = facts["finish_reason"]
    if reason["type"] == "abort" or isinstance(reason.get("matched"), str):
        raise RuntimeError(f"SGLang gave up on a request: {reason}")
    log_probs, tokens, _ = zip(*facts["output_token_logprobs"], strict=True)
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


def _require(success: bool, message: str) -> None:
    if not success:
        raise RuntimeError(f"SGLang: {message}")
