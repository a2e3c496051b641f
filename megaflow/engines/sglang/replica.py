"""One SGLang replica, or the part of one that is on this node."""

import asyncio
import json
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import torch

from megaflow.config.schema.rollout import KEEP_CACHE, RESTART
from megaflow.engines.cores import use_cores
from megaflow.engines.sglang.arguments import CONTEXT_MARGIN, sampling_parameters, server_arguments
from megaflow.engines.sglang.cpu.hooks import ATTENTION_BACKEND, prepare_sglang, share_the_lone_group
from megaflow.engines.sglang.cuda import (
    capture_fewer_graphs,
    keep_head_batch_invariant,
    prepare_cuda,
    prepare_import,
    wait_before_unmapping,
)
from megaflow.engines.sglang.dp_attention import prepare_dp_attention
from megaflow.engines.sglang.gate import GatePass, wait_at_gate
from megaflow.engines.sglang.loader import Loader, encode_call
from megaflow.engines.sglang.models.supported import prepare_family
from megaflow.engines.sglang.pausing import keep_versions_apart, sleep_while_paused
from megaflow.engines.sglang.probes import run_probes
from megaflow.engines.sglang.requests import Requests
from megaflow.engines.sglang.routes import prepare_scheduler_for_routes, read_routes
from megaflow.futures import RunningLoop
from megaflow.internals.sglang import cache_capacity
from megaflow.models.configs import link_with_config
from megaflow.sampling.messages import Probe, Sampling
from megaflow.sampling.settings import EngineSettings
from megaflow.tracking.compiling import announce_compiling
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

_AT_SYNC_VARIABLE = "MEGAFLOW_AT_SYNC"
_GATE_VARIABLE = "MEGAFLOW_GATE"


class ReplicaPlace(NamedTuple):
    """This node's place in its replica."""

    replica: int
    node: int
    nodes: int
    first_device: int
    host: str
    rendezvous: str
    threads: int
    gate: GatePass | None = None  # where its schedulers wait before they load the model


def _run_scheduler(server_args: Any, *arguments: Any, **options: Any) -> None:
    prepare_family(os.environ["MEGAFLOW_FAMILY"])
    loader = Loader()
    scheduler.Scheduler.megaflow_load = lambda self, call: loader.handle(self, call)
    sleep_while_paused()
    if gate := json.loads(os.environ[_GATE_VARIABLE]):
        wait_at_gate(GatePass(*gate))
    if os.environ[_AT_SYNC_VARIABLE] == KEEP_CACHE:
        keep_versions_apart()
    if server_args.enable_return_routed_experts:
        prepare_scheduler_for_routes()
    if not torch.cuda.is_available():
        use_cores(int(os.environ["MEGAFLOW_THREADS"]))
        share_the_lone_group()
    else:
        from megaflow.engines.sglang.sampler import register_sampler

        announce_compiling()
        register_sampler()
        if server_args.enable_memory_saver:
            wait_before_unmapping()
        if server_args.enable_deterministic_inference:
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
        self._is_paused = False  # by the driver
        self._stands_still = False  # the schedulers, for that or another reason
        os.environ[_AT_SYNC_VARIABLE] = settings.config.at_sync
        os.environ[_GATE_VARIABLE] = json.dumps(place.gate)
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
            capture_fewer_graphs(settings)
            arguments["base_gpu_id"] = place.first_device
        else:
            arguments["attention_backend"] = ATTENTION_BACKEND
        prepare_family(settings.model.spec.family)
        if settings.config.data_parallel_size > 1:
            prepare_dp_attention()
        arguments |= server_arguments(settings) | {"weight_version": str(self._weights_version)}
        if settings.model.config_changes:  # as a file, from which SGLang derives its further settings
            self._view = tempfile.TemporaryDirectory(prefix="megaflow-model-")
            link_with_config(settings.model.folder, settings.model.config(), Path(self._view.name))
            arguments["model_path"] = self._view.name
        self.server = _Server(**arguments)
        self.server.loop = RunningLoop("sglang")
        # The schedulers have this file of load figures open by now, and nothing else would ever remove it.
        Path(load_snapshot.shm_path_for(self.server.port_args.instance_id)).unlink(missing_ok=True)
        self.requests = Requests(self.server, settings)

    def longest_sequence(self) -> int:
        """Return the most tokens of one request that the cache is sure to hold. SGLang would cut a longer one short."""
        page = self.server.tokenizer_manager.server_args.resolved_dict()["page_size"]
        return cache_capacity(self.server) - max(CONTEXT_MARGIN, 2 * page)

    def warm_up(self) -> None:
        """Sample once in each of the run's ways, so that their kernels compile now and not in the middle of a step."""
        for sampling in self._settings.warm_up_samplings():
            parameters = sampling_parameters(self._settings, sampling)
            self.server.generate(input_ids=[[0, 0]], sampling_params=parameters, return_logprob=True)

    def probe(self) -> list[Probe]:
        """Compute a few sequences on each of SGLang's paths. It needs real weights, and no other request."""
        probes = run_probes(self.server, self._settings, self.in_schedulers)
        self._stand_still(True)
        self._flush_cache()
        self._go_on_if_free()
        return probes

    def check_routes(self) -> None:
        """Sample once, and fail unless the tokens' experts come back. It needs the model's real weights."""
        prompt = [0, 1, 2]
        parameters = sampling_parameters(self._settings, Sampling(2, temperature=0))
        reply = self.server.generate(input_ids=prompt, sampling_params=parameters, return_routed_experts=True)
        read_routes(reply["meta_info"], self._settings.model.spec, len(prompt) + len(reply["output_ids"]) - 1)

    def shutdown(self) -> None:
        self.server.loop.stop()
        self.server.shutdown()

    def in_schedulers(self, method: str, *arguments: Any) -> Any:
        """Call a method of `Loader` on every TP rank, and return the first rank's result."""
        with tempfile.TemporaryDirectory(prefix="megaflow-reply-") as folder:
            reply = Path(folder, "result")
            call = encode_call(method, arguments, reply)
            rpc = asyncio.to_thread(self.server.collective_rpc, "megaflow_load", call=call)
            self.server.loop.run_until_complete(rpc)  # this thread stays free for the signal of a scheduler's death
            return pickle.loads(reply.read_bytes()) if reply.exists() else None

    def open_inbox(self, readers_by_rank: list[int]) -> list[Handle]:
        """Begin a sync that this replica receives itself. Return a handle for each other replica on its device."""
        self._begin_update()
        return self.in_schedulers("open_inbox", readers_by_rank)

    def read_inbox(self, handles_by_rank: list[list[Handle]], reader: int) -> None:
        """Begin a sync that another process on each of this replica's devices receives."""
        self._begin_update()
        self.in_schedulers("read_inbox", handles_by_rank, reader)

    def end_update(self, version: int) -> None:
        self.in_schedulers("end")
        _require(*self.server.end_weight_update())
        self._is_updating = False
        self._flush_cache()
        if version != self._weights_version:
            self._weights_version = version
            change = io_struct.UpdateWeightVersionReqInput(new_version=str(version), abort_all_requests=False)
            self.server.loop.run_until_complete(self.server.tokenizer_manager.update_weight_version(change))
            if self._settings.config.at_sync == RESTART:
                self.requests.restart()
        self._go_on_if_free()

    def pause(self) -> None:
        """Stop sampling until `resume`. Open requests keep their tokens, and lose their cache unless a key keeps it."""
        self._is_paused = True
        self._stand_still(True)

    def resume(self) -> None:
        self._is_paused = False
        self._go_on_if_free()

    def reside(self, weights: bool, cache: bool) -> None:
        """Released weights come back empty, for a sync to fill, unless the settings keep a copy on the host."""
        away = {tag for tag, stays in {"weights": weights, "kv_cache": cache}.items() if not stays}
        if away - self._released:
            self._stand_still(True)
            self.server.release_memory_occupation(sorted(away - self._released))
        if self._released - away:
            self.server.resume_memory_occupation(sorted(self._released - away))
        self._released = away
        self._go_on_if_free()

    def _begin_update(self) -> None:
        self._stand_still(True)
        if not self._is_updating:  # a failed sync leaves SGLang's session open
            _require(*self.server.begin_weight_update())
            self._is_updating = True

    def _stand_still(self, stands_still: bool) -> None:
        """Stop the schedulers' passes, or let them go on.

        They are not idle just because no response is awaited: an aborted request runs one more pass, and so does the
        overlapped loop after the last response.
        """
        if stands_still == self._stands_still:
            return
        self._stands_still = stands_still
        manager = self.server.tokenizer_manager
        if stands_still:
            pause = io_struct.PauseGenerationReqInput(mode="in_place" if self._keeps_cache else "retract")
            self.server.loop.run_until_complete(manager.pause_generation(pause))
            self.in_schedulers("answer")  # so that a hung one is found now, and not in the middle of a transfer
        else:
            go_on = io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
            self.server.loop.run_until_complete(manager.continue_generation(go_on))
        self.requests.hold(stands_still)

    def _go_on_if_free(self) -> None:
        if not (self._is_paused or self._is_updating or self._released):
            self._stand_still(False)

    def _flush_cache(self) -> None:
        is_flushed = self.server.flush_cache().success
        _require(is_flushed or self._keeps_cache, "it refused to flush its prefix cache, which holds old weights' keys")

    @property
    def _keeps_cache(self) -> bool:
        return self._is_paused and self._settings.config.at_sync == KEEP_CACHE


def _require(success: bool, message: str) -> None:
    if not success:
        raise RuntimeError(f"SGLang: {message}")
