"""The experts that the real SGLang returns."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from megaflow.errors import RunError
from megaflow.inference.fleet import Fleet
from megaflow.sampling.messages import Request, Sampling
from tests.asynchrony.support import PROMPT, SEPARATE, update
from tests.support import oracle
from tests.support.routes import experts_of, free_routes, routers
from tests.support.runs import on_workers, tiny_run

R3 = "actor.router_replay.mode=R3"
LENGTH = 200


def request(seed, length=LENGTH, **more):
    return Request(np.array(PROMPT, np.int32), Sampling(length), seed, **more)


@torch.no_grad()
def as_sampled(models, response, keeps_cache):
    """The log-probs and the routes of the passes that sampled a response, whose weights changed at most once."""
    tokens = torch.tensor([PROMPT + response.tokens.tolist()])
    end = tokens.shape[1] - 1
    starts = [0, *(len(PROMPT) + first - 1 for first, _ in response.later_versions)]
    versions = [response.weights_version, *(version for _, version in response.later_versions)]
    cache = DynamicCache()
    logits, routes = [], []
    for version, start, stop in zip(versions, starts, [*starts[1:], end], strict=True):
        first = start if keeps_cache else 0
        with routers(experts_of(models[version])) as own:
            outputs = models[version](tokens[:, first:stop], past_key_values=cache if keeps_cache else None)
        logits.append(outputs.logits[0, start - first :])
        routes.append(torch.stack(own, 1)[start - first :])
    log_probs = torch.cat(logits)[len(PROMPT) - 1 :].log_softmax(-1).gather(1, tokens[0, len(PROMPT) :, None])
    return log_probs[:, 0], torch.cat(routes)


def assert_paired(models, response, keeps_cache=False, known=0):
    log_probs, routes = as_sampled(models, response, keeps_cache)
    torch.testing.assert_close(torch.from_numpy(response.log_probs), log_probs, rtol=0, atol=1e-4)
    assert response.routes.dtype == np.uint8
    assert response.routes.tolist() == routes[known:].tolist()


@pytest.mark.parametrize(
    "at_sync", ["recompute", *(pytest.param(way, marks=pytest.mark.slow) for way in ("keep_cache", "restart"))]
)
def test_each_log_prob_keeps_its_experts_through_a_sync(shells, tiny, tmp_path, monkeypatch, at_sync):
    """Two long requests run through two syncs, of which the first changes the weights."""
    monkeypatch.setattr("megaflow.preflight.setup.stop_tokens", lambda *_: (101,))  # which no response has
    model = tiny("qwen3_moe", max_position_embeddings=1024, eos_token_id=101)
    keys = [R3, "algorithm.max_staleness=1", f"rollout={{at_sync:{at_sync}}}", "actor.optim.lr=0.02"]
    keys += [f"data.max_response_length={LENGTH + 20}", "actor.ppo_max_token_len_per_gpu=1024"]
    with tiny_run(shells, model, tmp_path, SEPARATE, *keys) as run:
        generator = run.rollout.generator
        update(run)
        run.actor.export(tmp_path / "new").result()
        futures = generator.submit([[request(1)], [request(2, known_routes=7)]])
        for seed in 3, 4:
            futures += generator.submit([[request(seed, 5)]])
            futures[-1].result(60)  # so the long ones have had a few tokens too
            run.rollout.load_weights(run.actor).result(60)
        responses = [future.result(120) for future in futures]
        untrained = Request(np.array(PROMPT, np.int32), Sampling(2, is_for_training=False), 0)
        assert generator.submit([[untrained]])[0].result(60).routes is None

    models = oracle.load(model), oracle.load(tmp_path / "new")
    for response, known in zip(responses, (0, 7, 0, 0), strict=True):
        assert_paired(models, response, at_sync == "keep_cache", known)
    if at_sync != "restart":
        assert all(response.later_versions for response in responses[:2]), "the sync interrupted them"
        recomputed = free_routes(models[1], PROMPT, responses[0].tokens.tolist())
        assert recomputed[: len(PROMPT)].tolist() != responses[0].routes[: len(PROMPT)].tolist()


@pytest.mark.slow
def test_requests_that_outgrow_the_cache_keep_their_experts(shells, tiny, tmp_path, monkeypatch):
    """SGLang then retracts some of its own accord, in the middle of a decoding step."""
    monkeypatch.setattr("megaflow.preflight.setup.stop_tokens", lambda *_: (101,))
    model = tiny("qwen3_moe", max_position_embeddings=1024, eos_token_id=101)
    keys = [R3, f"data.max_response_length={LENGTH + 20}", "actor.ppo_max_token_len_per_gpu=1024"]
    keys += ["rollout.engine_kwargs.sglang={max_total_tokens:500,schedule_conservativeness:0.01}"]
    with tiny_run(shells, model, tmp_path, *keys) as run:
        futures = run.rollout.generator.submit([[request(seed) for seed in range(4)]])
        responses = [future.result(120) for future in futures]
    assert "Retract requests" in "".join(log.read_text() for log in tmp_path.rglob("rollout-0.log"))
    for response in responses:
        assert_paired([oracle.load(model)], response)


def _forget_the_argument(worker):
    from megaflow.engines.sglang import replica

    arguments = replica.server_arguments

    def once_without(settings):
        replica.server_arguments = arguments
        return arguments(settings) | {"enable_return_routed_experts": False}

    replica.server_arguments = once_without


def test_an_engine_that_returns_no_experts_is_found_at_the_start(shells, tiny, tmp_path, monkeypatch):
    launch = Fleet._launch

    def launch_without_routes(fleet, replicas):
        fleet._group.wait_until_up()
        on_workers(SimpleNamespace(group=fleet._group), _forget_the_argument)
        return launch(fleet, replicas)

    monkeypatch.setattr(Fleet, "_launch", launch_without_routes)
    with pytest.raises(RunError, match=r"routing replay needs .* and SGLang returned 0"):
        with tiny_run(shells, tiny("qwen3_moe"), tmp_path, R3):
            pytest.fail("the run has started")
