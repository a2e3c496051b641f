"""Carry out a plan, round by round: the trainer rank's side and the engine rank's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megaflow.models.spec import ModelSpec, Weight
from megaflow.weights.handover import Handle, shared_buffer
from megaflow.weights.link import Link, wait
from megaflow.weights.plan import Message, Plan
from megaflow.weights.shards import Piece
from megaflow.weights.slices import Box, Slices, held_dtype

type Delivery = list[tuple[list[Box], Tensor]]


class Sender:
    """A trainer rank's side. On a shared pool it also receives for the engine ranks on its device, into the inbox.

    Outbox and inbox each have two halves, used by alternate rounds: while one round travels, the next is packed and
    the previous is read. That makes two buckets in all.
    """

    def __init__(self, plan: Plan, rank: int, slices: Slices, link: Link, dtype: torch.dtype) -> None:
        self._rank = rank
        self._slices = slices
        self._link = link
        self._dtype = dtype
        own, first_peer = (rank, 0) if plan.shared else (None, plan.trainer.world)
        self._sends = [
            [m._replace(peers=[first_peer + p for p in m.peers if p != own]) for m in messages if m.peers != [own]]
            for messages in plan.sends(rank)
        ]
        has_engine = plan.shared and rank < plan.engine.world
        self._receives = plan.receives(rank) if has_engine else [[] for _ in plan.rounds]
        self._outbox = self._inbox = torch.empty(0)

    @property
    def bytes_sent(self) -> int:
        """To other devices, in one transfer."""
        return sum(m.size * len(m.peers) for messages in self._sends for m in messages) * self._dtype.itemsize

    def begin(self, readers: int) -> list[Handle]:
        """Make the buffers, and return a handle of the inbox for each of so many other processes."""
        device = self._link.device
        self._outbox = torch.empty(2 * _largest(self._sends), dtype=self._dtype, device=device)
        self._inbox, handles = shared_buffer(2 * _largest(self._receives), self._dtype, device, readers)
        self._pack(0)
        return handles

    def exchange(self, round_: int) -> None:
        sends = [(peer, flat) for m, flat in _laid_out(self._sends, round_, self._outbox) for peer in m.peers]
        arrivals = list(_laid_out(self._receives, round_, self._inbox))
        works = self._link.post(sends, [(m.peers[0], flat) for m, flat in arrivals if m.peers != [self._rank]])
        for message, flat in arrivals:
            if message.peers == [self._rank]:
                self._slices.read(message.boxes, flat)
        if round_ + 1 < len(self._sends):
            self._pack(round_ + 1)
        wait(works, self._link.device)

    def delivery(self, round_: int) -> Delivery:
        return [(message.boxes, flat) for message, flat in _laid_out(self._receives, round_, self._inbox)]

    def end(self) -> None:
        """Free the buffers."""
        self._outbox = self._inbox = torch.empty(0)
        if self._link.device.type == "cuda":
            torch.cuda.ipc_collect()

    def _pack(self, round_: int) -> None:
        for message, flat in _laid_out(self._sends, round_, self._outbox):
            self._slices.read(message.boxes, flat)


class Receiver:
    """An engine rank's side. With a link it receives for itself; without one, it reads another process's inbox."""

    def __init__(self, plan: Plan, rank: int, link: Link | None, dtype: torch.dtype) -> None:
        self._receives = plan.receives(rank)
        self._link = link
        self._dtype = dtype
        self._inbox = torch.empty(0)

    def open_inbox(self, readers: int) -> list[Handle]:
        """Begin a transfer over the link, and return a handle of the inbox for each of so many other processes."""
        assert self._link is not None
        size = 2 * _largest(self._receives)
        self._inbox, handles = shared_buffer(size, self._dtype, self._link.device, readers)
        return handles

    def read_inbox(self, handle: Handle) -> None:
        """Begin a transfer that another process on this device receives."""
        self._inbox = handle()

    def take(self, round_: int) -> Delivery:
        arrivals = list(_laid_out(self._receives, round_, self._inbox))
        if self._link is not None:
            wait(self._link.post([], [(message.peers[0], flat) for message, flat in arrivals]), self._link.device)
        return [(message.boxes, flat) for message, flat in arrivals]

    def end(self) -> None:
        was_on_gpu = self._inbox.is_cuda
        self._inbox = torch.empty(0)
        if was_on_gpu:
            torch.cuda.ipc_collect()


def whole_tensors(spec: ModelSpec, delivery: Delivery) -> dict[Weight, Tensor]:
    """Assemble a round of a plan whose engine layout is `whole`."""
    tensors: dict[Weight, Tensor] = {}
    slices = Slices()
    for boxes, flat in delivery:
        for weight in (box.weight for box in boxes):
            if weight not in tensors:
                tensors[weight] = flat.new_empty(spec.shape(weight.kind), dtype=held_dtype(weight.kind, flat.dtype))
                slices.add(weight, tensors[weight], [Piece(0, spec.length(weight.kind), 0)])
        slices.write(boxes, flat)
    return tensors


def _largest(rounds: list[list[Message]]) -> int:
    return max(1, *(sum(message.size for message in messages) for messages in rounds))


def _laid_out(rounds: list[list[Message]], round_: int, buffer: Tensor) -> Iterator[tuple[Message, Tensor]]:
    """Yield each message of a round, with its place in that round's half of the buffer."""
    position = round_ % 2 * len(buffer) // 2
    for message in rounds[round_]:
        size = message.size
        yield message, buffer[position : position + size]
        position += size
