"""Who sends which slice to whom, from a training layout to a rollout layout. Pure data, built without weights.

The plan is a sequence of rounds, each small enough for half a bucket on every sender and every receiver. It stores
each tensor once: how a tensor is cut depends only on its kind, and the choice of sender is arithmetic, so nothing
grows with the number of replicas.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megaflow.models.architecture import Kind
from megaflow.models.blocks import EMBEDDING
from megaflow.models.spec import ModelSpec, Weight
from megaflow.weights.layout import RolloutLayout, TrainLayout
from megaflow.weights.shards import Piece, megatron_pieces, sglang_experts, sglang_pieces
from megaflow.weights.slices import Box, sent_width


class Cut(NamedTuple):
    """`start:stop` of a kind of tensor goes from one trainer TP rank to one engine TP rank."""

    source: int
    shard: int
    start: int
    stop: int


class Owners(NamedTuple):
    """Slice i of a tensor's `sources` slices is on every `period`-th rank of `stages` from `phase + i`."""

    stages: tuple[int, ...]
    period: int
    phase: int
    sources: int


class Part(NamedTuple):
    """A tensor, or a strip of one that is too large for a round."""

    weight: Weight
    low: int
    high: int


@dataclass
class Lot:
    """The parts in one round that have the same owners."""

    turn: int  # how many lots these owners had before: it rotates the sending among them
    parts: list[Part] = field(default_factory=list)


class Message(NamedTuple):
    boxes: list[Box]
    peers: list[int]  # for the sender, all who get it; for a receiver, the sender

    @property
    def size(self) -> int:
        return sum(box.size for box in self.boxes)


class Plan:
    """With `shared`, engine rank i is on the device of trainer rank i. Sizes are in elements."""

    def __init__(self, spec: ModelSpec, trainer: TrainLayout, engine: RolloutLayout, shared: bool, bucket: int) -> None:
        self.spec = spec
        self.trainer = trainer
        self.engine = engine
        self.shared = shared
        self._stage_of_layer = trainer.stage_of_layer(spec.layers)
        self._cuts = {kind: list(self._cut(kind)) for kind in spec.kinds}
        experts_of_shard = [sglang_experts(spec, engine, shard) for shard in range(engine.tp)]
        self._keeps: dict[int | None, list[bool]] = {  # by expert, and then by engine TP rank
            expert: [expert is None or engine.whole or expert in kept for kept in experts_of_shard]
            for expert in (None, *range(spec.experts))
        }
        self.rounds = list(self._fill(max(bucket // 2, 1)))

    def sends(self, rank: int) -> list[list[Message]]:
        """Return what a trainer rank packs in each round. One message may go to several replicas."""
        stage, index = divmod(rank, self.trainer.stage_size)
        rounds: list[list[Message]] = [[] for _ in self.rounds]
        for messages, lots in zip(rounds, self.rounds, strict=True):
            for owners, lot in lots.items():
                source = index % owners.period - owners.phase
                if stage in owners.stages and 0 <= source < owners.sources:
                    for shard, senders in enumerate(self._senders(owners, lot)[source]):
                        peers = np.flatnonzero(senders == rank) * self.engine.tp + shard
                        if peers.size and (boxes := self._boxes(lot, shard).get(source)):
                            messages.append(Message(boxes, peers.tolist()))
        return rounds

    def receives(self, rank: int) -> list[list[Message]]:
        """Return what an engine rank gets in each round. Between any two ranks, the order is that of `sends`."""
        replica, shard = divmod(rank, self.engine.tp)
        return [
            [
                Message(boxes, [int(self._sender(owners, lot, source, shard, replica))])
                for owners, lot in lots.items()
                for source, boxes in self._boxes(lot, shard).items()
            ]
            for lots in self.rounds
        ]

    def traffic(self) -> tuple[np.ndarray, np.ndarray]:
        """Return what each trainer rank sends to other devices, and what each engine rank receives from anywhere."""
        sent = np.zeros(self.trainer.world)
        received = np.zeros(self.engine.tp)
        devices = np.arange(self.engine.world).reshape(-1, self.engine.tp).T
        lengths = {kind: self._lengths(kind) for kind in self._cuts}
        for owners, lot in (item for lots in self.rounds for item in lots.items()):
            sizes = sum(lengths[w.kind] * (high - low) * self._keeps[w.expert] for w, low, high in lot.parts)
            senders = self._senders(owners, lot)
            crosses = senders != (devices if self.shared else -1)
            sent += np.bincount(senders.ravel(), (np.expand_dims(sizes, 2) * crosses).ravel(), len(sent))
            received += np.sum(sizes, 0)
        return sent.astype(np.int64), np.tile(received, self.engine.replicas).astype(np.int64)

    def _lengths(self, kind: Kind) -> np.ndarray:
        """Return the lengths of a kind's cuts, by source and shard."""
        lengths = np.zeros((self.trainer.tp if _is_split_in_trainer(kind) else 1, self.engine.tp), np.int64)
        for cut in self._cuts[kind]:
            lengths[cut.source, cut.shard] = cut.stop - cut.start
        return lengths

    def _heaviest(self, kind: Kind) -> tuple[int, int]:
        """Return the most that one sender packs and that one receiver gets of a tensor, for each unit of its width."""
        lengths = self._lengths(kind) * self._keeps[0 if kind.in_expert else None]
        return int(lengths.sum(1).max()), int(lengths.sum(0).max())

    def _cut(self, kind: Kind) -> Iterator[Cut]:
        spec = self.spec
        whole = [Piece(0, self.spec.length(kind), 0)]
        for source in range(self.trainer.tp if _is_split_in_trainer(kind) else 1):
            if held := megatron_pieces(spec, kind, self.trainer.tp, source):
                for shard in range(self.engine.tp):
                    if kept := whole if self.engine.whole else sglang_pieces(spec, kind, self.engine, shard):
                        start = max(held[0].start, kept[0].start)
                        stop = min(held[-1].stop, kept[-1].stop)
                        if start < stop:
                            yield Cut(source, shard, start, stop)

    def _owners(self, weight: Weight) -> Owners:
        kind = weight.kind
        trainer = self.trainer
        if weight.layer is not None:
            stages: tuple[int, ...] = (self._stage_of_layer[weight.layer],)
        elif kind == EMBEDDING:
            stages = (0, trainer.pp - 1) if self.spec.tied and trainer.pp > 1 else (0,)
        else:
            stages = (trainer.pp - 1,)
        if weight.expert is not None:
            return Owners(stages, trainer.ep, weight.expert // (self.spec.experts // trainer.ep), 1)
        return Owners(stages, trainer.tp, 0, trainer.tp) if _is_split_in_trainer(kind) else Owners(stages, 1, 0, 1)

    def _fill(self, limit: int) -> Iterator[dict[Owners, Lot]]:
        """Fill rounds from every stage and expert rank in turn, so that all of them send at once."""
        heaviest = {kind: self._heaviest(kind) for kind in self._cuts}
        queues: dict[tuple[int, int], list[tuple[Owners, Part]]] = defaultdict(list)
        for weight in self.spec.weights():
            owners = self._owners(weight)
            width = sent_width(self.spec, weight.kind)
            strip = width if self.engine.whole else max(limit // max(heaviest[weight.kind]), 1)
            queue = queues[owners.stages[0], -1 if weight.expert is None else owners.phase]
            queue += [(owners, Part(weight, low, min(low + strip, width))) for low in range(0, width, strip)]

        turns: Counter[Owners] = Counter()
        lots: dict[Owners, Lot] = {}
        load = _Load()
        # Three at a time keeps an expert's tensors in one message.
        for batches in itertools.zip_longest(*(itertools.batched(q, 3) for q in queues.values()), fillvalue=()):
            for owners, part in itertools.chain(*batches):
                sent, received = (size * (part.high - part.low) for size in heaviest[part.weight.kind])
                readers = None if part.weight.expert is None else self._keeps[part.weight.expert].index(True)
                if load.add(owners, readers, sent, received) > limit and lots:
                    yield lots
                    lots = {}
                    load = _Load()
                    load.add(owners, readers, sent, received)
                if owners not in lots:
                    lots[owners] = Lot(turns[owners])
                    turns[owners] += 1
                lots[owners].parts.append(part)
        yield lots

    def _boxes(self, lot: Lot, shard: int) -> dict[int, list[Box]]:
        """Return what an engine TP rank gets of a lot, by source."""
        boxes = defaultdict(list)
        for weight, low, high in lot.parts:
            if self._keeps[weight.expert][shard]:
                for cut in self._cuts[weight.kind]:
                    if cut.shard == shard:
                        boxes[cut.source].append(Box(weight, cut.start, cut.stop, low, high))
        return boxes

    def _senders(self, owners: Owners, lot: Lot) -> np.ndarray:
        """Return the sending ranks, by source, shard and replica."""
        return self._sender(owners, lot, *np.ogrid[: owners.sources, : self.engine.tp, : self.engine.replicas])

    def _sender(self, owners: Owners, lot: Lot, source: Any, shard: Any, replica: Any) -> Any:
        """Return the rank that sends a slice.

        The holders of a slice take turns, unless one is on the receiver's device or in its TP or EP group.
        """
        stage_size = self.trainer.stage_size
        phase = owners.phase + source
        readers = sum(self._keeps[lot.parts[0].weight.expert])
        fan_out = readers if self.engine.whole else max(readers // owners.sources, 1)
        ticket = (lot.turn * self.engine.replicas + replica) * fan_out + shard % fan_out
        copies = stage_size // owners.period
        first = owners.stages[0]
        last = owners.stages[-1]
        sender = (first + ticket // copies % 2 * (last - first)) * stage_size + ticket % copies * owners.period + phase
        if not self.shared:
            return sender
        device = replica * self.engine.tp + shard
        is_beside = (device // stage_size == first) | (device // stage_size == last)
        return np.where(is_beside, device - device % owners.period + phase, sender)


class _Load:
    """An upper bound on what any one rank packs or receives in a round.

    A side is a pipeline stage or the engine. All its ranks bear the dense tensors, but only some bear each expert.
    """

    def __init__(self) -> None:
        self._dense: Counter[object] = Counter()
        self._of_experts: Counter[object] = Counter()
        self._most_of_experts: Counter[object] = Counter()

    def add(self, owners: Owners, readers: int | None, sent: int, received: int) -> int:
        """`readers` names the engine ranks that keep an expert's tensor, and is None for any other tensor."""
        sides = [("engine", readers, received), *((stage, owners.phase, sent) for stage in owners.stages)]
        for side, ranks, size in sides:
            if readers is None:
                self._dense[side] += size
            else:
                self._of_experts[side, ranks] += size
                self._most_of_experts[side] = max(self._most_of_experts[side], self._of_experts[side, ranks])
        return max(self._dense[side] + self._most_of_experts[side] for side, _, _ in sides)


def _is_split_in_trainer(kind: Kind) -> bool:
    return kind.split is not None and not kind.in_expert
