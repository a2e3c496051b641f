"""Several replicas on one device: they train what one replica trains, and share the sync and the release of memory."""

import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from megaflow.inference.fleet import Fleet
from megaflow.sampling.messages import Sampling
from tests.agents.support import write
from tests.cluster.processes import wait_for
from tests.judge.support import judged
from tests.replay.support import AGENT, R3
from tests.rollout.support import checksums, load_from_files, oracle_log_probs, prompts, separate, update
from tests.support import oracle
from tests.support.runs import megatron, on_workers, read_metrics, tiny_run, train

pytestmark = pytest.mark.timeout(600)
THREE = "rollout.replicas_per_gpu=3"
TWO = "rollout.replicas_per_gpu=2"


def requests_by_replica(run):
    return on_workers(run.rollout, lambda worker: int(next(worker.engine.requests._ids), 16))


def test_one_replica_and_three_on_a_device_train_the_same_weights(shells, tiny, tmp_path):
    alone = train(shells, tiny(), tmp_path / "one")
    with tiny_run(shells, tiny(), tmp_path / "three", THREE, "rollout.free_cache_engine=true") as run:
        run.setup.flow(run)
        assert [count > 0 for count in requests_by_replica(run)] == [True] * 3
        update(run)
        assert on_workers(run.rollout, lambda worker: worker.engine._released) == [{"weights", "kv_cache"}] * 3
    together = read_metrics(tmp_path / "three/run")

    start = load_file(tiny() / "model.safetensors")
    one, three = (load_file(tmp_path / name / "run/final/model.safetensors") for name in ("one", "three"))
    assert not any(torch.equal(one[name], start[name]) for name in one)
    torch.testing.assert_close(three, one, rtol=0, atol=0)
    assert together[-1]["perf/sync_bytes_received"] == 3 * alone[-1]["perf/sync_bytes_received"]


@pytest.mark.slow
@pytest.mark.parametrize("feature", ["lora_with_routes", "agent", "judge", "resume"])
def test_other_features_train_the_same_weights_with_two_replicas(shells, tiny, tmp_path, feature):
    model = tiny("qwen3_moe") if feature == "lora_with_routes" else tiny()
    keys = {
        "lora_with_routes": ["model.lora.rank=4", R3, "global_profiler.steps=[1]", "rollout.profiler.enable=true"],
        "agent": [
            f"rollout.agent.function={write(tmp_path / 'agent.py', AGENT)}:solve",
            "reward.custom_reward_function.path=null",
            "data.max_response_length=64",
        ],
        "judge": judged(tiny("qwen2"), tmp_path, "judge.free_cache_engine=true", "rollout.free_cache_engine=true"),
        "resume": [],
    }[feature]
    keys += ["actor.ppo_max_token_len_per_gpu=256", "trainer.total_training_steps=2"]
    train(shells, model, tmp_path / "one", *keys)
    if feature == "resume":
        train(shells, model, tmp_path / "two", *keys, "trainer.stop_after_step=1")
    with tiny_run(shells, model, tmp_path / "two", *keys, TWO) as run:
        run.setup.flow(run)
        assert [count > 0 for count in requests_by_replica(run)] == [True] * 2
    start = load_file(model / "model.safetensors")
    one, two = (load_file(tmp_path / name / "run/final/model.safetensors") for name in ("one", "two"))
    assert not all(torch.equal(one[name], start[name]) for name in one)
    torch.testing.assert_close(two, one, rtol=0, atol=0)


@pytest.mark.parametrize(
    "layout",
    [
        [separate(1, 1), THREE],
        pytest.param([separate(2, 2), TWO, megatron("actor", tp=2)], marks=pytest.mark.slow),
        pytest.param([TWO, megatron("actor", pp=2), "rollout.checkpoint_engine.backend=full"], marks=pytest.mark.slow),
    ],
    ids=["separate", "separate-2x2", "shared-2x2"],
)
def test_every_replica_gets_the_weights_that_travel_to_its_device_once(shells, tiny, tmp_path, layout):
    with tiny_run(shells, tiny(), tmp_path, *layout) as run:
        before = checksums(run)
        update(run)
        metrics = run.rollout.load_weights(run.actor).result()
        synced = checksums(run)
        run.actor.export(tmp_path / "trained").result()
        load_from_files(run, tmp_path / "trained")
        assert checksums(run) == synced and synced[0] != before[0]
        devices = {(role.pool, place.first_rank) for role in (run.actor, run.rollout) for place in role.group.places}
        assert on_workers(run.actor, lambda worker: worker.sender._link._backend.size())[0] == len(devices)
        if run.rollout.has_own_pool:
            model_bytes = sum(tensor.nbytes for tensor in load_file(tiny() / "model.safetensors").values())
            assert metrics["perf/sync_bytes_sent"] == run.rollout.pool.size * model_bytes
            assert metrics["perf/sync_bytes_received"] == len(synced) * model_bytes


@pytest.mark.slow
def test_the_next_replica_receives_for_its_device_while_the_first_is_replaced(shells, tiny, tmp_path):
    def sync_and_check(name):
        update(run)
        run.rollout.load_weights(run.actor).result()
        run.actor.export(tmp_path / name).result()
        batch = run.rollout.generate(prompts([5, 6, 7], n=8), Sampling(6), 1).result()
        expected = oracle_log_probs(oracle.load(tmp_path / name), batch)
        torch.testing.assert_close(batch["rollout_log_probs"].values, expected, rtol=0, atol=1e-4)

    keys = separate(1, 1), THREE, "algorithm.max_staleness=1", "algorithm.rollout_correction.bypass_mode=true"
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        fleet = run.rollout.fleet
        may_replace = threading.Event()
        replace = fleet._replace
        fleet._replace = lambda replica: may_replace.wait(300) and replace(replica)
        psutil.Process(on_workers(run.rollout, lambda worker: worker.engine.server.get_all_child_pids())[0][0]).kill()
        sync_and_check("without")
        assert fleet.up == [1, 2]
        may_replace.set()
        wait_for(lambda: all(future.done() for future in fleet._replacements.values()), 200)
        sync_and_check("with")
        assert fleet.generator.serving == [0, 1, 2] and requests_by_replica(run)[0] > 0


def test_sglang_starts_beside_the_trainer_but_loads_its_model_only_in_its_turn(shells, tiny, tmp_path, monkeypatch):
    log = tmp_path / "run/logs/rollout-0.log"
    before_its_turn = []

    def look_and_start(fleet, start=Fleet.start):
        wait_for(lambda: log.exists() and "Init parallel ends" in log.read_text(), 200)
        time.sleep(2)
        before_its_turn.append(log.read_text())
        start(fleet)

    monkeypatch.setattr(Fleet, "start", look_and_start)
    with tiny_run(shells, tiny(), tmp_path, "rollout.engine_kwargs.sglang.log_level=info"):
        assert "Load weight begin" in log.read_text()
    assert "Load weight begin" not in before_its_turn[0]
