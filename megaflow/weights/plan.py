"""Who sends which slice to whom, from a training layout to a rollout layout. Pure data, built without weights.

The plan is a sequence of rounds, each small enough for half a bucket on every sender and every receiver. It stores
each tensor once: how a tensor is cut depends only on its kind, and the choice of sender is arithmetic, so nothing
grows with the number of replicas.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megaflow.weights.families import EMBEDDING, Kind
from megaflow.weights.layout import RolloutLayout, TrainLayout
from megaflow.weights.shards import Piece, megatron_pieces, sglang_experts, sglang_pieces
from megaflow.weights.slices import Box
from megaflow.weights.spec import ModelSpec, Weight


class Cut(NamedTuple):
    """`start:stop` of a kind of tensor goes from one trainer TP rank to one engine TP rank."""

    source: int
    shard: int
    start: int
    stop: int


class Owners(NamedTuple):
    """The ranks that hold the same slices: in each of `stages`, every `period`-th rank from `phase` on."""

    stages: tuple[int, ...]
    period: int
    phase: int


class Part(NamedTuple):
    """A tensor, or a strip of one that is too large for a round."""

    weight: Weight
    low: int
    high: int


@dataclass
class Lot:
    """The parts in one round that have the same owners, TP rank aside."""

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
        self.spec, self.trainer, self.engine, self.shared = spec, trainer, engine, shared
        self._stage_of_layer = trainer.stage_of_layer(spec.layers)
        self._cuts = {kind: list(self._cut(kind)) for kind in spec.kinds}
        self._experts = [sglang_experts(spec, engine, shard) for shard in range(engine.tp)]
        self.rounds = list(self._fill(max(bucket // 2, 1)))

    def sends(self, rank: int) -> list[list[Message]]:
        """For each round, what a trainer rank packs. One message may go to several replicas."""
        stage, index = divmod(rank, self.trainer.stage_size)
        rounds: list[list[Message]] = [[] for _ in self.rounds]
        for messages, lots in zip(rounds, self.rounds, strict=True):
            own = {
                o: lot for o, lot in lots.items() if stage in o.stages and (o.phase < 0 or index % o.period == o.phase)
            }
            for shard, boxes, senders in self._routes(own):
                if (replicas := np.flatnonzero(senders == rank)).size:
                    messages.append(Message(boxes, (replicas * self.engine.tp + shard).tolist()))
        return rounds

    def receives(self, rank: int) -> list[list[Message]]:
        """For each round, what an engine rank gets. Between any two ranks, the order is that of `sends`."""
        replica, own_shard = divmod(rank, self.engine.tp)
        return [
            [Message(boxes, [int(senders[replica])]) for _, boxes, senders in self._routes(lots, own_shard)]
            for lots in self.rounds
        ]

    def traffic(self) -> tuple[np.ndarray, np.ndarray]:
        """What each trainer rank sends to other devices, and what each engine rank receives from anywhere."""
        sent, received = np.zeros(self.trainer.world, np.int64), np.zeros(self.engine.world, np.int64)
        first_ranks = np.arange(0, self.engine.world, self.engine.tp)
        for lots in self.rounds:
            for shard, boxes, senders in self._routes(lots):
                size = sum(box.size for box in boxes)
                received[first_ranks + shard] += size
                np.add.at(sent, senders[senders != first_ranks + shard] if self.shared else senders, size)
        return sent, received

    def _cut(self, kind: Kind) -> Iterator[Cut]:
        spec, whole = self.spec, [Piece(0, self.spec.length(kind), 0)]
        for source in range(self.trainer.tp if _is_split_in_trainer(kind) else 1):
            if held := megatron_pieces(spec, kind, self.trainer.tp, source):
                for shard in range(self.engine.tp):
                    for kept in whole if self.engine.whole else sglang_pieces(spec, kind, self.engine, shard):
                        start, stop = max(held[0].start, kept.start), min(held[-1].stop, kept.stop)
                        if start < stop:
                            yield Cut(source, shard, start, stop)

    def _owners(self, weight: Weight) -> Owners:
        """A phase of -1 stands for the TP rank, which each cut names."""
        kind, trainer = weight.kind, self.trainer
        if weight.layer is not None:
            stages: tuple[int, ...] = (self._stage_of_layer[weight.layer],)
        elif kind == EMBEDDING:
            stages = (0, trainer.pp - 1) if self.spec.tied and trainer.pp > 1 else (0,)
        else:
            stages = (trainer.pp - 1,)
        if weight.expert is not None:
            return Owners(stages, trainer.ep, weight.expert // (self.spec.experts // trainer.ep))
        return Owners(stages, trainer.tp, -1) if _is_split_in_trainer(kind) else Owners(stages, 1, 0)

    def _fill(self, limit: int) -> Iterator[dict[Owners, Lot]]:
        """Fill rounds from every stage and expert rank in turn, so that all of them send at once."""
        heaviest = {kind: _heaviest(cuts) for kind, cuts in self._cuts.items()}
        queues: dict[tuple[int, int], list[tuple[Owners, Part]]] = defaultdict(list)
        for weight in self.spec.weights():
            owners, width = self._owners(weight), self.spec.width(weight.kind)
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
                if load.add(owners, part.weight, sent, received) > limit and lots:
                    yield lots
                    lots, load = {}, _Load()
                    load.add(owners, part.weight, sent, received)
                if owners not in lots:
                    lots[owners] = Lot(turns[owners])
                    turns[owners] += 1
                lots[owners].parts.append(part)
        yield lots

    def _routes(
        self, lots: dict[Owners, Lot], only_shard: int | None = None
    ) -> Iterator[tuple[int, list[Box], np.ndarray]]:
        """Each message of the lots: the engine TP rank that it is for, its boxes, and its sender for each replica."""
        for owners, lot in lots.items():
            messages: dict[int, dict[int, list[Box]]] = defaultdict(lambda: defaultdict(list))
            for weight, low, high in lot.parts:
                for source, shard, start, stop in self._cuts[weight.kind]:
                    if weight.expert is None or self.engine.whole or weight.expert in self._experts[shard]:
                        messages[source][shard].append(Box(weight, start, stop, low, high))
            for source, boxes_of_shard in messages.items():
                phase = source if owners.phase < 0 else owners.phase
                senders = self._senders(owners._replace(phase=phase), lot.turn, list(boxes_of_shard))
                for (shard, boxes), row in zip(boxes_of_shard.items(), senders, strict=True):
                    if only_shard in (None, shard):
                        yield shard, boxes, row

    def _senders(self, owners: Owners, turn: int, shards: list[int]) -> np.ndarray:
        """By shard and replica. The owners take turns, unless one is on the receiver's device or next to it."""
        stage_size, replicas = self.trainer.stage_size, np.arange(self.engine.replicas)
        ticket = (turn * len(replicas) + replicas) * len(shards) + np.arange(len(shards))[:, None]
        which_stage, copy = np.divmod(ticket, stage_size // owners.period)
        senders = np.take(owners.stages, which_stage, mode="wrap") * stage_size + copy * owners.period + owners.phase
        if not self.shared:
            return senders
        device = replicas * self.engine.tp + np.array(shards)[:, None]
        is_beside = (device // stage_size == owners.stages[0]) | (device // stage_size == owners.stages[-1])
        return np.where(is_beside, device - device % owners.period + owners.phase, senders)


class _Load:
    """An upper bound on what any one rank packs or receives in a round."""

    def __init__(self) -> None:
        self._received = 0
        self._dense: Counter[int] = Counter()
        self._by_expert_rank: Counter[Owners] = Counter()
        self._experts: Counter[int] = Counter()

    def add(self, owners: Owners, weight: Weight, sent: int, received: int) -> int:
        self._received += received
        if weight.expert is None:
            self._dense.update(dict.fromkeys(owners.stages, sent))
        else:
            self._by_expert_rank[owners] += sent
            self._experts[owners.stages[0]] = max(self._experts[owners.stages[0]], self._by_expert_rank[owners])
        return max(self._received, *(self._dense[stage] + self._experts[stage] for stage in owners.stages))


def _is_split_in_trainer(kind: Kind) -> bool:
    return kind.split is not None and not kind.in_expert


def _heaviest(cuts: list[Cut]) -> tuple[int, int]:
    """The most that one sender packs and that one receiver gets of a tensor, for each unit of its width."""
    sent: Counter[int] = Counter()
    received: Counter[int] = Counter()
    for cut in cuts:
        sent[cut.source] += cut.stop - cut.start
        received[cut.shard] += cut.stop - cut.start
    return max(sent.values()), max(received.values())
