"""Connect the processes of a replica that has DP attention. A controller passes requests to groups of schedulers.

SGLang would connect them over fixed TCP ports, on which two replicas of one node collide. Here they use Unix sockets,
and only what has to cross nodes goes over TCP.
"""

import os
import tempfile
import uuid
from collections import OrderedDict
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from megaflow.engines.sglang.cuda import prepare_import
from megaflow.internals.sglang import gather_padded_logits
from megaflow.sampling.messages import Request
from megaflow.weights.link import join

if torch.cuda.is_available():  # this is the first module that a spawned controller or scheduler imports
    prepare_import()

_POLL_MS = 10
_REMEMBERED = 1 << 16  # prompts and episodes


@cache
def prepare_dp_attention() -> None:
    """Call this before the engine starts. It changes nothing for an engine without DP attention."""
    from sglang.srt.entrypoints import engine
    from sglang.srt.server_args import PortArgs

    init_new = PortArgs.init_new

    def addresses(server_args: Any, dp_rank: int | None = None, worker_ports: Any = None) -> Any:
        if server_args.attn_dp_size == 1:
            return init_new(server_args, dp_rank, worker_ports)
        return _replica_addresses(server_args) if dp_rank is None else worker_ports[dp_rank]

    PortArgs.init_new = staticmethod(addresses)
    engine.run_data_parallel_controller_process = _run_controller
    engine.run_scheduler_process_with_init_pipe = _run_scheduler


def _replica_addresses(server_args: Any) -> Any:
    from sglang.srt.server_args import PortArgs
    from sglang.srt.utils.network import get_free_port_below_ephemeral

    replies = _unix_address()
    if server_args.nnodes > 1:
        # SGLang binds this one itself. No connection is given a port from that range in the meantime.
        [replies] = _from_first_node(server_args, "replies", [_tcp_address(get_free_port_below_ephemeral())])
    return PortArgs(
        tokenizer_ipc_name=replies,
        scheduler_input_ipc_name=_unix_address(),
        detokenizer_ipc_name=_unix_address(),
        nccl_port=get_free_port_below_ephemeral(),
        rpc_ipc_name=_unix_address(),
        metrics_ipc_name=_unix_address(),
        tokenizer_worker_ipc_name=None,
        decoupled_spec_ipc_config=None,
        instance_id=uuid.uuid4().hex[:12],
    )


def _run_controller(**arguments: Any) -> None:
    from sglang.srt.managers import data_parallel_controller as module

    prepare_dp_attention()
    module.DataParallelController.launch_dp_attention_schedulers = _launch_schedulers
    module.run_data_parallel_controller_process(**arguments)


def _launch_schedulers(controller: Any, server_args: Any, port_args: Any) -> None:
    import zmq
    from sglang.srt.utils.network import get_zmq_socket

    inputs = []
    if server_args.node_rank == 0:
        for group in range(server_args.attn_dp_size):
            address = _tcp_address("*") if server_args.nnodes > 1 else _unix_address()
            controller.workers[group] = get_zmq_socket(controller.context, zmq.PUSH, address, True)
            inputs.append(controller.workers[group].getsockopt_string(zmq.LAST_ENDPOINT))
    if server_args.nnodes > 1:
        inputs = _from_first_node(server_args, "inputs", inputs)
    # Only the first group may get calls, which it passes to all ranks. SGLang would send each to the next in turn.
    groups = [replace(port_args, scheduler_input_ipc_name=each, rpc_ipc_name="inproc://unused") for each in inputs]
    groups[0].rpc_ipc_name = port_args.rpc_ipc_name
    controller.launch_tensor_parallel_group(server_args, port_args, 0, None, groups)


class Dealer:
    """Deals prompts to the DP groups in turn. A prompt's samples and an episode's turns go where their cache is."""

    def __init__(self, groups: int) -> None:
        self._groups = groups
        self._dealt = 0
        self._group_of: OrderedDict[tuple[str, int], int] = OrderedDict()  # the least recently used first

    def group_of(self, request: Request) -> int:
        if self._groups == 1:
            return 0
        keys = [("prompt", hash(request.prompt.tobytes()))]
        if request.episode is not None:
            keys.insert(0, ("episode", request.episode))
        group = next((self._group_of[key] for key in keys if key in self._group_of), None)
        if group is None:
            group = self._dealt % self._groups
            self._dealt += 1
        for key in keys:
            self._group_of[key] = group
            self._group_of.move_to_end(key)
        while len(self._group_of) > _REMEMBERED:
            self._group_of.popitem(last=False)
        return group


def _run_scheduler(*arguments: Any) -> None:
    from sglang.srt.managers.data_parallel_controller import run_scheduler_process_with_init_pipe
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper

    handle_rpc_request = Scheduler.handle_rpc_request

    def answer_from_first_rank(scheduler: Any, request: Any) -> Any:
        answer = handle_rpc_request(scheduler, request)
        return None if scheduler.tp_group.rank_in_group else answer

    Scheduler.handle_rpc_request = answer_from_first_rank
    gather_padded_logits()
    # All groups take each step together, and a message wakes only one of them. SGLang's would sleep for a second.
    IdleSleeper.maybe_sleep = lambda sleeper: sleeper.poller.poll(_POLL_MS)
    run_scheduler_process_with_init_pipe(*arguments)


def _from_first_node(server_args: Any, key: str, addresses: list[str]) -> list[str]:
    store = join(os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"])
    if server_args.node_rank == 0:
        store.set(f"megaflow/{key}", " ".join(addresses))
    return store.get(f"megaflow/{key}").decode().split()


def _unix_address() -> str:
    return f"ipc://{tempfile.gettempdir()}/{uuid.uuid4().hex[:12]}"


def _tcp_address(port: int | str) -> str:
    host = os.environ["SGLANG_HOST_IP"]
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
