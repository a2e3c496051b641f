"""Hold a role's schedulers back from their devices' memory until the driver lets them have it, and divide it."""

from datetime import timedelta
from typing import NamedTuple

import torch

from megaflow.sampling.settings import engine_work_bytes
from megaflow.weights.link import Rendezvous, join

_OPEN = "open"
_LONGEST_WAIT = timedelta(days=7)  # the roles that start first have deadlines of their own
_GIB = 2**30


class Gate:
    """The driver's side. Schedulers import SGLang and connect while other roles start, and then wait at `url`."""

    def __init__(self, host: str) -> None:
        self._rendezvous = Rendezvous(host)
        self.url = self._rendezvous.url

    def open(self) -> None:
        join(self.url).set(_OPEN, "1")


class GatePass(NamedTuple):
    """What a scheduler is told of its gate. Those of one replica, or of one GPU, have the same."""

    url: str
    first_rank: int  # of the replica's devices, among its pool's
    replicas: int  # on each of them
    utilization: float  # of a card, for all of those together


def wait_at_gate(gate: GatePass) -> None:
    """Make this scheduler wait before it loads its model, and on a GPU take its share of the card."""
    from sglang.srt.distributed import bootstrap

    measure = bootstrap.measure_pre_model_load_memory

    def wait_and_measure(*, device: str, **options: object) -> float:
        store = join(gate.url)
        store.wait([_OPEN], _LONGEST_WAIT)
        free_gib = measure(device=device, **options)
        if device != "cuda":
            return free_gib
        # The first to get here decides for the other ranks and replicas, and for their replacements.
        share = share_of_card(gate.utilization, free_gib * _GIB, torch.cuda.mem_get_info()[1]) / _GIB / gate.replicas
        share_gib = float(store.compare_set(f"share from rank {gate.first_rank}", "", str(share)))
        if gate.replicas > 1:
            _count_only_own_memory(free_gib)
        # SGLang fills what is free, but for the part of this figure that lies beyond its `mem_fraction_static`.
        return (free_gib - share_gib) / (1 - gate.utilization / gate.replicas)

    bootstrap.measure_pre_model_load_memory = wait_and_measure


def share_of_card(utilization: float, free: float, card: float) -> float:
    """Return the bytes for the weights and caches of a GPU's replicas.

    SGLang would take a share of what is free, so whatever a trainer leaves on the card would shrink its cache. As in
    the plan, it is a share of the whole card, as far as that leaves room to work. It is never less than SGLang's own.
    """
    return max(min(utilization * card, free - engine_work_bytes(card)), utilization * free)


def _count_only_own_memory(free_gib: float) -> None:
    """SGLang charges its cache with all that any process has taken since it began to load, as other replicas do."""
    from sglang.srt.mem_cache import kv_cache_configurator

    def still_free_gib(*arguments: object, **options: object) -> float:
        torch.cuda.empty_cache()
        return free_gib - torch.cuda.memory_reserved() / _GIB

    kv_cache_configurator.get_available_gpu_memory = still_free_gib
