"""Single requests on the real SGLang: none waits for another, and work goes to the replica that has room."""

import queue
import time
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch

from megaflow.cluster import watch
from megaflow.errors import RunError
from megaflow.sampling.messages import Request, Sampling
from tests.cluster.processes import wait_for
from tests.rollout.support import oracle_log_probs, prompts
from tests.support import oracle
from tests.support.runs import on_workers, tiny_run


def request(token, seed=0):
    return Request(np.array([5, token], np.int32), Sampling(6), seed)


def scheduler_of(run, replica):
    return psutil.Process(on_workers(run.rollout, lambda worker: worker.engine.server.get_all_child_pids())[replica][0])


def test_a_free_replica_takes_the_work_that_a_stalled_one_has_no_room_for(shells, tiny, tmp_path):
    groups = [[request(token)] for token in range(10, 22)]
    with tiny_run(shells, tiny(), tmp_path, "trainer.n_gpus_per_node=2", "rollout.max_num_seqs=1") as run:
        expected = [future.result().tokens.tolist() for future in run.rollout.generator.submit(groups)]
        stalled = scheduler_of(run, 0)
        stalled.suspend()
        try:
            futures = run.rollout.generator.submit(groups)
            wait_for(lambda: sum(future.done() for future in futures) == 10, 14)
            assert [row for row, future in enumerate(futures) if not future.done()] == [0, 2]
        finally:
            stalled.resume()
        assert [future.result(60).tokens.tolist() for future in futures] == expected


def test_sampling_goes_on_while_the_worker_is_not_being_called(shells, tiny, tmp_path):
    def begin_and_idle(worker):
        worker.engine.requests.begin({7: request(9)})
        end = time.monotonic() + 60
        while worker.engine.requests._outcomes.empty() and time.monotonic() < end:
            time.sleep(0.05)
        return not worker.engine.requests._outcomes.empty(), list(worker.engine.requests.finished())

    with tiny_run(shells, tiny(), tmp_path) as run:
        assert on_workers(run.rollout, begin_and_idle) == [(True, [7])]


def test_a_frozen_scheduler_fails_its_requests_and_all_later_ones(shells, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_INSPECT_EVERY_S", 0.3)
    with tiny_run(shells, tiny(), tmp_path) as run:
        frozen = scheduler_of(run, 0)
        frozen.suspend()
        try:
            (future,) = run.rollout.generator.submit([[request(9)]])
            with pytest.raises(RunError, match=rf"rollout worker 0 .* is frozen: its process {frozen.pid} "):
                future.result(60)
            with pytest.raises(RunError, match="is frozen"):
                run.rollout.generator.submit([[request(9)]])
        finally:
            frozen.resume()


@pytest.mark.parametrize(("staleness", "longest"), [(0, 0.5), (1, 0.1)])
def test_a_quiet_replica_waits_longer_unless_it_may_be_interrupted(shells, tiny, tmp_path, staleness, longest):
    def waits_of_two_calls(worker):
        engine, waits = worker.engine.requests, []
        outcomes = [None, ("gone", {}), None]

        def get(timeout):
            waits.append(timeout)
            if outcome := outcomes.pop(0):
                return outcome
            raise queue.Empty

        with (
            patch.object(engine, "_outcomes", SimpleNamespace(get=get)),
            patch.object(engine, "_awaited", {"long"}),
            patch("megaflow.engines.sglang.requests.time", SimpleNamespace(monotonic=lambda: 60)),
        ):
            engine._last_news = 0
            engine.finished()
            engine.finished()
        return waits

    with tiny_run(shells, tiny(), tmp_path, f"algorithm.max_staleness={staleness}") as run:
        [(quiet, still_quiet, after_a_response)] = on_workers(run.rollout, waits_of_two_calls)
    assert [quiet, still_quiet, after_a_response] == pytest.approx([longest, longest, 0.1])


def test_what_different_prompts_begin_with_is_computed_once(shells, tiny, tmp_path):
    def record_prefills(worker):
        server, worker.prefills = worker.engine.server, []
        generate = server.async_generate

        async def recording(**arguments):
            replies = await generate(**arguments)
            if not arguments.get("stream"):
                worker.prefills.append([reply["meta_info"]["cached_tokens"] for reply in replies])
            return replies

        server.async_generate = recording

    opening = list(range(10, 26))
    with tiny_run(shells, tiny(), tmp_path) as run:
        on_workers(run.rollout, record_prefills)
        groups = prompts(*([*opening, *end] for end in ([50, 7], [], [50, 8, 9], [3], [60])), n=2)
        batch = run.rollout.generate(groups, Sampling(3), 1).result()
        [prefills] = on_workers(run.rollout, lambda worker: worker.prefills)
        on_workers(run.rollout, lambda worker: delattr(worker.engine.server, "async_generate"))
    assert prefills[0] == [0] and min(prefills[1]) >= len(opening) - 1
    expected = oracle_log_probs(oracle.load(tiny()), batch)
    torch.testing.assert_close(batch["rollout_log_probs"].values, expected, rtol=0, atol=1e-4)
