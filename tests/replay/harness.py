"""Compare the engine on routes that its routers would not choose with transformers on the same routes."""

import random
from functools import cache

import pytest
import torch

from megaflow.batch import ROUTES, Ragged
from megaflow.engines.megatron.engine import Engine
from megaflow.models.hub import Model
from tests.support import oracle
from tests.support.ranks import run_ranks
from tests.support.routes import experts_of, free_routes, score_on
from tests.support.trees import episode_trees, read_tokens, tree_size
from tests.training.harness import (
    ENTROPY_COEFF,
    OPTIM,
    TEMPERATURE,
    assert_tensors_match,
    loss_for,
    own_rows,
    whole_gradients,
)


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


def _replay_and_record(model, case, batch):
    engine = Engine(model, case.config, case.dtype, OPTIM, replays_routes=True)
    rows = own_rows(engine, batch)
    own = batch.select(rows)
    result = dict(rows=rows, outputs=engine.infer(own, case.limits, TEMPERATURE))
    result["recorded"] = engine.infer(own.without(ROUTES), case.limits, TEMPERATURE, records_routes=True)
    result["shares"] = engine.backward(own, loss_for(batch), case.limits, TEMPERATURE)
    return result | dict(gradients=whole_gradients(engine), tokens=engine.last_work.tokens)


def assert_routes_are_replayed_and_recorded(tiny, case):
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
