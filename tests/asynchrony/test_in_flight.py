"""Requests that are in flight on the real SGLang when its weights change."""

import time

import numpy as np
import psutil
import pytest
import torch
from transformers import DynamicCache

from megaflow.sampling.messages import Request, Sampling
from tests.asynchrony.support import PROMPT, SEPARATE, update
from tests.support import oracle
from tests.support.runs import on_workers, tiny_run

LENGTH = 600


def request(seed, length=LENGTH):
    return Request(np.array(PROMPT, np.int32), Sampling(length), seed)


@torch.no_grad()
def on_old_cache(old, new, response):
    """The log-probs of a response whose later tokens come from the new weights, on the old ones' keys and values."""
    tokens = torch.tensor([PROMPT + response.tokens.tolist()])
    switch = len(PROMPT) + response.later_versions[0][0] - 1
    cache = DynamicCache()
    logits = [
        old(tokens[:, :switch], past_key_values=cache).logits,
        new(tokens[:, switch:-1], past_key_values=cache).logits,
    ]
    return torch.cat(logits, 1)[0, len(PROMPT) - 1 :].log_softmax(-1).gather(1, tokens[0, len(PROMPT) :, None])[:, 0]


@torch.no_grad()
def on_own_cache(models, response):
    by_version = torch.stack([oracle.score(model, PROMPT, response.tokens.tolist())[0] for model in models])
    return by_version.gather(0, torch.from_numpy(response.token_versions()).long()[None])[0]


@pytest.mark.parametrize("at_sync", ["recompute", "keep_cache", "restart"])
def test_a_sync_interrupts_running_and_queued_requests(shells, tiny, tmp_path, monkeypatch, at_sync):
    """Two requests run and a third is queued, on a prompt that is in the cache. A fourth comes after the sync."""
    monkeypatch.setattr("megaflow.preflight.setup.stop_tokens", lambda *_: (101,))  # which no response has
    model = tiny(max_position_embeddings=1024, eos_token_id=101)
    keys = ["algorithm.max_staleness=1", f"rollout={{at_sync:{at_sync},max_num_seqs:2}}", "actor.optim.lr=0.02"]
    keys += [f"data.max_response_length={LENGTH + 20}", "actor.ppo_max_token_len_per_gpu=1024"]
    with tiny_run(shells, model, tmp_path, SEPARATE, *keys) as run:
        generator = run.rollout.generator
        run.rollout.load_weights(run.actor).result()  # so that the next one is quick
        update(run)
        run.actor.export(tmp_path / "new").result()
        generator.submit([[request(0, 2)]])[0].result(60)
        futures = generator.submit([[request(1), request(2), request(3, 20)]])
        time.sleep(0.3)
        run.rollout.load_weights(run.actor).result(60)
        assert not any(future.done() for future in futures[:2]), "the sync waits for no request"
        futures += generator.submit([[request(4, 20)]])
        responses = [future.result(120) for future in futures]

        if at_sync == "recompute":
            (long,) = generator.submit([[request(5)]])
            time.sleep(0.3)
            assert long.cancel()
            generator.submit([[request(6, 2)]])[0].result(60)
            assert on_workers(run.rollout, lambda worker: len(worker.engine.server.tokenizer_manager.rid_to_state)) == [
                0
            ]

            run.rollout._pause()
            scheduler = psutil.Process(on_workers(run.rollout, lambda w: w.engine.server.get_all_child_pids())[0][0])
            assert scheduler.cpu_percent(1) < 25, "a paused scheduler leaves its core to the trainer"

    models = oracle.load(model), oracle.load(tmp_path / "new")
    versions = [np.unique(response.token_versions()).tolist() for response in responses]
    assert versions == [[1] if at_sync == "restart" else [0, 1]] * 2 + [[1], [1]]
    assert [len(response.tokens) for response in responses] == [LENGTH, LENGTH, 20, 20]
    for response in responses:
        expected = on_own_cache(models, response)
        if at_sync == "keep_cache" and response.later_versions:
            assert (expected - torch.from_numpy(response.log_probs)).abs().max() > 0.01
            expected = on_old_cache(*models, response)
        torch.testing.assert_close(torch.from_numpy(response.log_probs), expected, rtol=0, atol=1e-4)
