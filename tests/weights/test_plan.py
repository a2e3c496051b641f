"""Plans between random layouts, carried out by the real senders and receivers with every rank in one process."""

import itertools
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megaflow.models.blocks import EMBEDDING
from megaflow.models.spec import ModelSpec
from megaflow.weights.layout import RolloutLayout, TrainLayout
from megaflow.weights.plan import Plan
from megaflow.weights.shards import Piece, megatron_pieces, sglang_experts, sglang_pieces
from megaflow.weights.slices import Slices
from megaflow.weights.transfer import Receiver, Sender
from tests.support.models import FAMILIES, tiny_config
from tests.weights.shapes import BUCKET, LARGE_SYNCS

SMALLEST_BUCKET = 2200  # twice the most that one column of one tensor can take on a sender


@st.composite
def plans(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    family = one_of(*FAMILIES)
    shape = dict(
        num_key_value_heads=one_of(1, 2, 4), tie_word_embeddings=one_of(False, True), vocab_size=one_of(9, 101)
    )
    spec = ModelSpec.of(tiny_config(family, hidden_size=16, **shape))
    tp, engine_tp, shared = one_of(1, 2, 4), one_of(1, 2, 4), one_of(False, True)
    pp, vpp, first = one_of((1, 1, None), (2, 1, None), (2, 2, None), (2, 1, 3), (3, 1, 2), (4, 1, None))
    ep, engine_ep = (one_of(1, 2, 4), min(one_of(1, 2, 4), engine_tp)) if spec.experts else (1, 1)
    world = max(tp, ep, engine_tp if shared else 1) * pp * one_of(1, 2, 3)
    trainer = TrainLayout(world, tp, pp, vpp, ep, first)
    engine = RolloutLayout(
        world if shared else engine_tp * one_of(1, 2, 3), engine_tp, engine_ep, one_of(False, False, True)
    )
    assume(world <= 24 and not [*trainer.faults(spec, "actor"), *engine.faults(spec)])
    bucket = one_of(SMALLEST_BUCKET, 9000, 1 << 20)
    return Plan(spec, trainer, engine, shared, bucket), bucket


def numbered_tensors(spec):
    """No two elements of the model are equal."""
    tensors, first = {}, 1
    for weight in spec.weights():
        shape = spec.shape(weight.kind)
        tensors[weight] = torch.arange(first, first := first + int(np.prod(shape)), dtype=torch.float32).view(shape)
    return tensors


def cut(tensors, pieces_of):
    slices = Slices()
    for weight, tensor in tensors.items():
        for piece in pieces_of(weight):
            slices.add(weight, tensor, [piece._replace(offset=piece.start)])
    return slices


def trainer_pieces(plan, rank, weight):
    spec, layout = plan.spec, plan.trainer
    stage, index = divmod(rank, layout.stage_size)
    if weight.layer is not None:
        is_here = layout.stage_of_layer(spec.layers)[weight.layer] == stage
    else:
        is_last = stage == layout.pp - 1
        is_here = (stage == 0 or (spec.tied and is_last)) if weight.kind == EMBEDDING else is_last
    if weight.expert is not None:
        is_here &= weight.expert * layout.ep // spec.experts == index % layout.ep
    return megatron_pieces(spec, weight.kind, layout.tp, index % layout.tp) if is_here else []


def engine_pieces(plan, rank, weight):
    spec, layout = plan.spec, plan.engine
    if layout.whole:
        return [Piece(0, spec.length(weight.kind), 0)]
    is_here = weight.expert is None or weight.expert in sglang_experts(spec, layout, rank % layout.tp)
    return sglang_pieces(spec, weight.kind, layout, rank % layout.tp) if is_here else []


class Network:
    """Pairs messages by their order alone, as NCCL does. Data moves only in `deliver`, so early reuse would show."""

    def __init__(self):
        self.sends, self.receives = defaultdict(deque), defaultdict(deque)
        self.sent, self.crossed = defaultdict(int), defaultdict(list)

    def link(self, rank):
        def post(sends, receives):
            for peer, tensor in sends:
                self.sends[rank, peer].append(tensor)
            for peer, tensor in receives:
                self.receives[peer, rank].append(tensor)
            return []

        return SimpleNamespace(post=post, device=torch.device("cpu"))

    def deliver(self):
        for source, target in {*self.sends, *self.receives}:
            assert source != target
            for sent, received in zip(
                self.sends.pop((source, target)), self.receives.pop((source, target)), strict=True
            ):
                assert sent.shape == received.shape
                self.crossed[target].append(received.copy_(sent).clone())
                self.sent[source] += len(sent)


@settings(max_examples=120)
@given(plans())
def test_every_kept_element_arrives_exactly_once(drawn):
    (plan, bucket), network = drawn, Network()
    tensors, trainers, engines = numbered_tensors(plan.spec), range(plan.trainer.world), range(plan.engine.world)
    held = [cut(tensors, lambda weight, rank=rank: trainer_pieces(plan, rank, weight)) for rank in trainers]
    senders = [Sender(plan, rank, held[rank], network.link(rank), torch.float32) for rank in trainers]
    links = [None if plan.shared else network.link(len(trainers) + rank) for rank in engines]
    receivers = [Receiver(plan, rank, links[rank], torch.float32) for rank in engines]
    handles = [sender.begin(readers=int(plan.shared)) for sender in senders]
    for rank, receiver in enumerate(receivers):
        if plan.shared:
            receiver.read_inbox(handles[rank][0])
        else:
            receiver.open_inbox(readers=0)

    written = [{weight: torch.zeros_like(tensor) for weight, tensor in tensors.items()} for _ in engines]
    kept = [cut(written[rank], lambda weight, rank=rank: engine_pieces(plan, rank, weight)) for rank in engines]
    arrived, deliveries = [0 for _ in engines], []
    for round_ in range(len(plan.rounds) + 1):
        if round_ < len(plan.rounds):
            for sender in senders:
                sender.exchange(round_)
        late, deliveries = deliveries, [r.take(round_) for r in receivers] if round_ < len(plan.rounds) else []
        network.deliver()
        for rank, delivery in enumerate(late):  # a round behind, as on a shared pool
            for boxes, flat in delivery:
                kept[rank].write(boxes, flat)
                arrived[rank] += len(flat)

    for rank in engines:
        expected = cut(tensors, lambda weight, rank=rank: engine_pieces(plan, rank, weight))
        assert all(torch.equal(got, wanted) for (_, got), (_, wanted) in zip(kept[rank], expected, strict=True))
        assert arrived[rank] == sum(box.size for box, _ in expected), "so nothing was written twice"
        if plan.shared and network.crossed[rank]:
            local = torch.cat([view.flatten() for _, view in held[rank]])
            assert not torch.isin(torch.cat(network.crossed[rank]), local).any(), "it was on the device already"
    sent, received = plan.traffic()
    assert (sent.tolist(), received.tolist()) == ([network.sent[rank] for rank in trainers], arrived)
    assert [sender.bytes_sent for sender in senders] == (4 * sent).tolist()
    if not plan.engine.whole:
        assert max(len(sender._outbox) + len(sender._inbox) for sender in senders) <= 2 * bucket
        assert max(receiver._inbox.numel() for receiver in receivers) <= bucket


@pytest.mark.parametrize("name", [name for name in LARGE_SYNCS if "DeepSeek" not in name])
def test_senders_share_the_load_on_1024_ranks(name):
    shape, trainer, engine, shared = LARGE_SYNCS[name]
    spec = shape()
    assert not [*trainer.faults(spec, "actor"), *engine.faults(spec)]
    plan = Plan(spec, trainer, engine, shared, BUCKET)
    sent, received = plan.traffic()
    assert sent.max() <= 2 * sent.mean()
    parameters = sum(spec.length(weight.kind) * spec.width(weight.kind) for weight in spec.weights())
    assert round(parameters / 1e9) == (235 if spec.experts else 71)
    assert 1 <= received.min() * engine.tp / parameters <= received.max() * engine.tp / parameters < 1.03
    for messages in itertools.chain(plan.sends(trainer.world - 1), plan.receives(engine.world - 1)):
        assert sum(message.size for message in messages) <= BUCKET // 2
