"""One rank of a large job, alone on the counting null GPU, and what it has to be told because nothing is computed."""

import random
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend "fake"

from megaflow.engines.megatron import engine
from megaflow.engines.megatron.dispatch import Dispatcher
from megaflow.weights.slices import Slices

# The most by which the tokens that a rank's experts receive differ from an even share.
EXPERT_IMBALANCE = 0.1
_NCCL_ID_BYTES = 128


class _StoreOfAbsentPeers(dist.Store):
    """Ranks only ask it for the id of an NCCL communicator, which the counting null GPU never reads."""

    def set(self, key: str, value: bytes) -> None:
        pass

    def get(self, key: str) -> bytes:
        return bytes(_NCCL_ID_BYTES)

    def add(self, key: str, value: int) -> int:
        return value

    def check(self, keys: list[str]) -> bool:
        return False

    def clone(self) -> "_StoreOfAbsentPeers":
        return self


STORE = _StoreOfAbsentPeers()


def play_rank(rank: int, world: int) -> None:
    """Join a job in which PyTorch's NCCL groups are real, so that their host time and the memory they hold count."""
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=STORE, rank=rank, world_size=world)
    new_group = dist.new_group

    def new_group_without_gloo(*arguments: Any, backend: str | None = None, **options: Any) -> Any:
        return new_group(*arguments, backend="fake" if backend == "gloo" else backend, **options)

    def gather_copies(gathered: list[Any], own: Any, group: Any = None) -> None:
        gathered[:] = [own] * len(gathered)

    dist.new_group = new_group_without_gloo
    dist.all_gather_object = gather_copies
    Slices.load = lambda slices, model: None
    engine.check_kernels = lambda *arguments, **options: None
    engine.takes_fa4 = lambda *arguments: True
    Dispatcher._sent = _Splits(imbalance=0)
    Dispatcher._received = _Splits(EXPERT_IMBALANCE)


class _Splits:
    """Replaces the numbers of rows for each peer once the dispatcher has waited for them, since it reads garbage."""

    def __init__(self, imbalance: float) -> None:
        self._imbalance = imbalance
        self._layers: dict[Dispatcher, int] = {}
        self._splits: dict[Dispatcher, list[int]] = {}

    def __get__(self, dispatcher: Dispatcher, owner: type) -> list[int]:
        return self._splits[dispatcher]

    def __set__(self, dispatcher: Dispatcher, garbage: list[int]) -> None:
        even = dispatcher._shape[0] * dispatcher.config.moe_router_topk
        # A recomputed layer gets the rows that its first pass got.
        draws = random.Random(hash((even, self._layers.setdefault(dispatcher, len(self._layers)))))
        rows = round(even * (1 + draws.uniform(-self._imbalance, self._imbalance)))
        peers = len(garbage)
        self._splits[dispatcher] = [(rows + peer) // peers for peer in range(peers)]
