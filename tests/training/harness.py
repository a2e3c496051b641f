"""The same three updates on the engine, at any layout, and on the oracle."""

import random
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
import torch.distributed as dist

from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.losses import policy_loss
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.megatron import OptimConfig, OptimizerOverrides, TrainedMegatronConfig, TransformerOverrides
from megaflow.config.schema.roles import ActorConfig
from megaflow.engines.megatron import logprobs
from megaflow.engines.megatron.engine import Engine
from megaflow.engines.megatron.parameters import slices_of
from megaflow.models.hub import Model
from megaflow.packing.balance import PackLimits, balance
from tests.support.ranks import run_ranks

OPTIM = OptimConfig(lr=1e-3, betas=(0.8, 0.95), eps=1e-5, weight_decay=0.1, clip_grad=0.5)
TEMPERATURE, ENTROPY_COEFF = 0.7, 0.05
# As the plan may choose them.
FIRST_LAYER_AGAIN = dict(recompute_granularity="full", recompute_method="block", recompute_num_layers=1)
KEEPS_LOGITS = dict(recompute_logits=False)


@dataclass(frozen=True)
class Case:
    family: str = "llama"
    tp: int = 1
    pp: int = 1
    dp: int = 1
    vpp: int | None = None
    ep: int = 1
    share: bool = True
    max_tokens: int = 48
    max_rows: int | None = None
    dtype: torch.dtype = torch.float32
    megatron: dict = field(default_factory=dict)
    transformer: dict = field(default_factory=dict)
    cp: int = 1
    optimizer: dict = field(default_factory=dict)

    @property
    def world(self):
        return self.tp * self.cp * self.pp * self.dp

    @property
    def limits(self):
        return PackLimits(self.max_tokens, self.max_rows, self.share)

    @property
    def config(self):
        overrides = TransformerOverrides(**self.transformer)
        return TrainedMegatronConfig(
            self.tp, self.pp, self.vpp, self.ep, self.cp, override_transformer_config=overrides, **self.megatron
        )

    def optim(self, base=OPTIM):
        return replace(base, override_optimizer_config=OptimizerOverrides(**self.optimizer))

    def __str__(self):
        changed = {k: v for k, v in vars(self).items() if v != getattr(Case(), k) and not isinstance(v, dict)}
        return (
            ",".join(f"{k}={v}" for k, v in (changed | self.megatron | self.transformer | self.optimizer).items())
            or "plain"
        )


def ragged_batch(seed, groups=((5, (1, 3, 8, 20)), (9, (2, 9, 4, 7)), (1, (6, 5)), (12, (11,)))):
    """`groups` holds each prompt's length and its responses'. Rows come shuffled, and long responses have holes."""
    generator = random.Random(seed)

    def tokens(count):
        return [generator.randrange(101) for _ in range(count)]

    rows = [(prompt, tokens(n)) for length, sizes in groups for prompt in [tokens(length)] for n in sizes]
    generator.shuffle(rows)
    responses = [response for _, response in rows]
    return Batch(
        prompts=Ragged.of([prompt for prompt, _ in rows]),
        responses=Ragged.of(responses),
        response_mask=Ragged.of(
            [[t not in (4, 5) or len(r) < 9 for t in range(len(r))] for r in responses], torch.bool
        ),
        advantages=Ragged.of([[generator.gauss(0, 1) for _ in r] for r in responses], torch.float32),
    )


def own_rows(engine, batch):
    replica = engine.layout.replica_of(dist.get_rank())
    if "replica" in batch:
        return [row for row in range(len(batch)) if batch["replica"][row] == replica]
    return balance(batch, engine.layout.dp)[replica]


def held(slices):
    return [(box.weight.name, box.weight.kind.axis, box.start, view.float().cpu().clone()) for box, view in slices]


def add_up_gradients(engine):
    """The distributed optimizer leaves each DP rank with only its own part of each bucket summed."""
    for chunk in engine.optimizer.wrapped:
        for buffer in (
            chunk.buffers + chunk.expert_parallel_buffers if chunk.ddp_config.use_distributed_optimizer else []
        ):
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                parts = list(bucket.grad_data.chunk(group.size()))
                dist.all_gather(parts, parts[group.rank()].clone(), group=group)


def whole_gradients(engine):
    add_up_gradients(engine)
    return held(slices_of(engine.chunks, engine.model.spec, of=lambda parameter: parameter.main_grad))


def loss_for(batch):
    return partial(
        policy_loss, config=ActorConfig(entropy_coeff=ENTROPY_COEFF), aggregate=Aggregation.over(batch["response_mask"])
    )


def _train(model, case, batches, optim):
    logprobs.CHUNK_TOKENS = logprobs.GPU_TRAINING_CHUNK_TOKENS = 7
    engine = Engine(model, case.config, case.dtype, case.optim(optim))
    rows = own_rows(engine, batches[0])
    result = dict(rows=rows, outputs=engine.infer(batches[0].select(rows), case.limits, TEMPERATURE), norms=[])
    for batch in batches:
        engine.backward(batch.select(own_rows(engine, batch)), loss_for(batch), case.limits, TEMPERATURE)
        if "gradients" not in result:
            result["gradients"] = whole_gradients(engine)
        result["norms"].append(engine.optimizer.step(optim.lr))
        engine.reside(weights=False, state=False)
        engine.reside(weights=True, state=True)
    return result | dict(parameters=held(engine.slices))


def train_engine(folder, case, batches, optim=OPTIM):
    return run_ranks(case.world, _train, Model.find(str(folder)), case, batches, optim)


def train_oracle(folder, batches):
    from tests.support import oracle

    model = oracle.load(folder)
    optimizer = oracle.adamw(model, OPTIM.lr, OPTIM.weight_decay, betas=OPTIM.betas, eps=OPTIM.eps)
    result = dict(norms=[])
    for batch in batches:
        rows = zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)
        log_probs, entropy = map(torch.cat, zip(*(oracle.score(model, *row, TEMPERATURE) for row in rows), strict=True))
        mask = batch["response_mask"].values
        optimizer.zero_grad()
        (-batch["advantages"].values * log_probs - ENTROPY_COEFF * entropy)[mask].mean().backward()
        if "gradients" not in result:
            outputs = Batch(
                log_probs=batch["responses"].like(log_probs.detach() * mask),
                entropy=batch["responses"].like(entropy.detach() * mask),
            )
            result |= dict(outputs=outputs, gradients=oracle.as_saved(model, lambda parameter: parameter.grad))
        result["norms"].append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIM.clip_grad)))
        optimizer.step()
    return result | dict(parameters=oracle.as_saved(model))


THREE_BATCHES = [ragged_batch(seed) for seed in range(3)]


@cache
def three_oracle_steps(folder):
    return train_oracle(folder, THREE_BATCHES)


def assert_tensors_match(ranks, expected, tolerance):
    """Every slice on every rank is right, and together they cover every tensor."""
    unseen = {name: torch.ones_like(tensor, dtype=torch.bool) for name, tensor in expected.items()}
    for name, axis, start, view in (piece for pieces in ranks for piece in pieces):
        wanted = expected[name].narrow(axis, start, view.shape[axis])
        torch.testing.assert_close(view.view(wanted.shape), wanted, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format)
        unseen[name].narrow(axis, start, view.shape[axis]).fill_(False)
    assert not [name for name, left in unseen.items() if left.any()]


def assert_equals_oracle(ranks, expected, tolerance=1e-5):
    answered = set()
    for rank in (rank for rank in ranks if rank["outputs"] is not None):
        wanted = expected["outputs"].select(rank["rows"])
        answered.update(rank["rows"])
        for name in "log_probs", "entropy":
            torch.testing.assert_close(rank["outputs"][name].values, wanted[name].values, rtol=0, atol=tolerance)
    assert len(answered) == len(expected["outputs"])
    for name in "gradients", "parameters":
        assert_tensors_match([rank[name] for rank in ranks], expected[name], tolerance)
    for rank in ranks:
        torch.testing.assert_close(rank["norms"], expected["norms"], rtol=tolerance, atol=0)
