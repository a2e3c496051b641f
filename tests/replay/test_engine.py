"""The engine on routes that its routers would not choose, against transformers on the same routes."""

import random
from functools import cache

import pytest
import torch

from megaflow.batch import Ragged
from megaflow.data.balance import PackLimits, pack
from megaflow.data.routes import ROUTES
from megaflow.engines.megatron.engine import Engine
from megaflow.engines.megatron.packing import Pack
from megaflow.models.hub import Model
from tests.replay.test_rows import rows_with_routes
from tests.support import oracle
from tests.support.ranks import run_ranks
from tests.support.routes import experts_of, free_routes, score_on
from tests.support.trees import episode_trees, read_tokens, tree_size
from tests.training.harness import (
    ENTROPY_COEFF,
    FIRST_LAYER_AGAIN,
    OPTIM,
    TEMPERATURE,
    Case,
    assert_tensors_match,
    loss_for,
    own_rows,
    whole_gradients,
)

FULL = dict(recompute_granularity="full")
MOE_ONLY = dict(
    megatron=dict(transformer_kwargs=dict(recompute_modules=["moe"])),
    transformer=dict(recompute_granularity="selective"),
)
CASES = [Case("qwen3_moe", tp=2, pp=2, transformer=FULL), Case("deepseek_v3", dp=2, ep=2)]
CASES += [Case("qwen3_moe", transformer=FIRST_LAYER_AGAIN)]
SLOW_CASES = [
    Case("qwen3_moe"),
    Case("qwen3_moe", share=False),
    Case("qwen3_moe", tp=2),
    Case("qwen3_moe", tp=2, cp=2, ep=2),
    Case("qwen3_moe", dp=2, ep=2),
    Case("deepseek_v3", tp=2),
    Case("glm4_moe", pp=2, transformer=FULL),  # its first stage has no experts
    Case("qwen3_5_moe_text", tp=2),
    Case("gpt_oss", dp=2, ep=2),
    Case("qwen3_moe", pp=2, transformer=FULL),
    Case("qwen3_moe", pp=2, vpp=2, transformer=FULL),
    Case("qwen3_moe", tp=2, ep=2, **MOE_ONLY),
    Case("qwen3_moe", dp=2, ep=2, max_tokens=512, transformer=FULL),
]


def rows_of(batch):
    return zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)


def with_random_routes(batch, experts, layers, choices):
    """Rows agree on their common tokens' routes, except that every third has others from some token on.

    The last row has no routes, as a supervised example among sampled rows has none.
    """

    def routes(tokens, version):
        generator = random.Random(repr((tokens, version)))
        return [sorted(generator.sample(range(experts), choices)) for _ in range(layers)]

    rows = [
        [routes(tokens[: end + 1], row % 3 == 0 and end >= row // 2) for end in range(len(tokens))]
        for row, tokens in enumerate(read_tokens(batch))
    ]
    return batch.join(**{ROUTES: Ragged.of([*rows[:-1], []], torch.uint8)})


@cache
def expected_of(folder):
    model = oracle.load(folder)
    batch = episode_trees(0)
    free = [free_routes(model, *row) for row in rows_of(batch)]
    batch = with_random_routes(batch, experts_of(model), *free[0].shape[1:])
    scored = [
        score_on(model, *row, routes.long(), TEMPERATURE)
        for row, routes in zip(rows_of(batch), batch[ROUTES].rows(), strict=True)
    ]
    log_probs, entropy, _ = map(torch.cat, zip(*scored, strict=True))
    mask = batch["response_mask"]
    (-batch["advantages"].values * log_probs - ENTROPY_COEFF * entropy)[mask.values].mean().backward()

    forced = batch[ROUTES].values.long()
    own = torch.cat([routes for _, _, routes in scored[:-1]])
    loads = torch.stack([layer.flatten().bincount(minlength=experts_of(model)) for layer in forced.unbind(1)]).double()
    imbalance = loads.amax(1) / loads.mean(1)
    metrics = {
        "routing/differing_share": float((forced != own).any(-1).double().mean()),
        "routing/load_imbalance/mean": float(imbalance.mean()),
        "routing/load_imbalance/max": float(imbalance.max()),
        "routing/idle_expert_share": 0,
    }
    gradients = oracle.as_saved(model, lambda parameter: parameter.grad)
    return batch, dict(
        log_probs=mask.like(log_probs.detach() * mask.values), gradients=gradients, metrics=metrics, free=free
    )


def test_rows_share_a_token_only_while_its_routes_agree():
    first = [0] * 9
    second = [0] * 3 + [1] + [0] * 5
    batch = rows_with_routes(first, second, first, [], second)
    packed = Pack.of(batch, True, 1)
    assert [len(set(packed.paths[0]) & set(path)) for path in packed.paths] == [9, 3, 9, 0, 3]
    assert len(packed.tokens) == 9 + 6 + 9
    assert len(pack(batch.without(ROUTES), PackLimits(16))) == 1
    assert all(len(Pack.of(rows, True, 1).tokens) <= 16 for rows in batch.split(pack(batch, PackLimits(16))))


def _replay_and_record(model, case, batch):
    engine = Engine(model, case.config, case.dtype, OPTIM, replays_routes=True)
    rows = own_rows(engine, batch)
    own = batch.select(rows)
    result = dict(rows=rows, outputs=engine.infer(own, case.limits, TEMPERATURE))
    result["recorded"] = engine.infer(own.without(ROUTES), case.limits, TEMPERATURE, records_routes=True)
    result["shares"] = engine.backward(own, loss_for(batch), case.limits, TEMPERATURE)
    return result | dict(gradients=whole_gradients(engine), tokens=engine.last_work.tokens)


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES)], ids=str
)
def test_gradients_are_those_on_the_given_routes_and_recorded_routes_are_the_routers(tiny, case):
    folder = tiny(case.family)
    batch, expected = expected_of(folder)
    assert expected["metrics"]["routing/differing_share"] > 0.5
    ranks = run_ranks(case.world, _replay_and_record, Model.find(str(folder)), case, batch)

    assert_tensors_match([rank["gradients"] for rank in ranks], expected["gradients"], 1e-5)
    last_stage = [rank for rank in ranks if rank["outputs"] is not None]
    assert {row for rank in last_stage for row in rank["rows"]} == set(range(len(batch)))
    for rank in last_stage:
        wanted = torch.cat([expected["log_probs"].rows()[row] for row in rank["rows"]])
        torch.testing.assert_close(rank["outputs"]["log_probs"].values, wanted, rtol=0, atol=1e-5)
        assert rank["recorded"][ROUTES].tolist() == [expected["free"][row].tolist() for row in rank["rows"]]
        metrics = {name: case.dp * rank["shares"][name] for name in expected["metrics"]}
        assert metrics == pytest.approx(expected["metrics"], abs=1e-9)
    if case.share:
        assert sum(rank["tokens"] for rank in last_stage) / case.tp / case.cp < tree_size(batch, share=False)
