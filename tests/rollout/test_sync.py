"""Weights in the real engine after a sync, against what SGLang's own loader makes of the same model's files."""

from types import SimpleNamespace

import pytest
import torch

from megaflow.errors import RunError
from megaflow.inference.worker import RolloutWorker
from megaflow.sampling.messages import Sampling
from tests.rollout.support import checksums, load_from_files, oracle_log_probs, prompts, separate, update
from tests.support import oracle
from tests.support.runs import megatron, on_workers, tiny_run

FULL = "rollout.checkpoint_engine.backend=full"


def rollout(tp, ep=1):
    return f"rollout={{tensor_model_parallel_size:{tp},expert_parallel_size:{ep}}}"


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", [megatron("actor", pp=2), "actor.megatron.virtual_pipeline_model_parallel_size=2", rollout(4)]),
        pytest.param("mistral", [megatron("actor", tp=2), rollout(4), separate(2, 4)], marks=pytest.mark.slow),
        pytest.param("qwen2", [megatron("actor"), rollout(1)], marks=pytest.mark.slow),
        pytest.param("qwen2", [megatron("actor"), rollout(2)], marks=pytest.mark.slow),
        pytest.param("qwen2", [megatron("actor"), rollout(4)], marks=pytest.mark.slow),
        pytest.param("qwen2", [megatron("actor", tp=2), rollout(1)], marks=pytest.mark.slow),
        pytest.param("qwen2", [megatron("actor", tp=2), rollout(2)], marks=pytest.mark.slow),
        pytest.param("qwen2", [megatron("actor", tp=2), rollout(4)], marks=pytest.mark.slow),
        ("qwen2", [megatron("actor", tp=4), rollout(2), separate(4, 2), FULL]),
        pytest.param("qwen3", [megatron("actor", tp=2, pp=2), rollout(4)], marks=pytest.mark.slow),
        ("qwen3", [megatron("actor", pp=2), rollout(2), FULL, "model.dtype=bf16"]),
        pytest.param("qwen3_moe", [megatron("actor", pp=2, ep=2), rollout(4)], marks=pytest.mark.slow),
        ("qwen3_moe", [megatron("actor", ep=4), rollout(4, ep=2), separate(4, 4)]),
        pytest.param("mixtral", [megatron("actor", tp=2, ep=2), rollout(4)], marks=pytest.mark.slow),
        pytest.param("mixtral", [megatron("actor", ep=2), rollout(2), FULL], marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(c for c in "".join(value) if c.isdigit()),
)
def test_the_engine_holds_the_trained_weights_bit_for_bit(shells, tiny, tmp_path, family, layout):
    with tiny_run(shells, tiny(family), tmp_path, *layout) as run:
        loaded = checksums(run)
        load_from_files(run, tiny(family))
        assert checksums(run) == loaded

        update(run)
        run.rollout.load_weights(run.actor).result()
        trained = checksums(run)
        run.actor.export(tmp_path / "trained").result()
        load_from_files(run, tmp_path / "trained")
        assert checksums(run) == trained != loaded

        batch = run.rollout.generate(prompts([5, 6, 7], n=4), Sampling(6), 1).result()
    expected, tolerance = (
        oracle_log_probs(oracle.load(tmp_path / "trained"), batch),
        0.1 if "bf16" in layout[-1] else 1e-4,
    )
    torch.testing.assert_close(batch["rollout_log_probs"].values, expected, rtol=0, atol=tolerance)


def test_verifying_finds_an_engine_with_stale_weights(shells, tiny, tmp_path):
    with tiny_run(shells, tiny(), tmp_path) as run:
        update(run)
        run.actor.export(tmp_path / "trained").result()
        run.rollout.group.call(RolloutWorker.verify, tiny()).result()
        with pytest.raises(RunError, match=r"\d+ of SGLang's parameters differ from the trainer's, first model\."):
            run.rollout.group.call(RolloutWorker.verify, tmp_path / "trained").result()


def test_a_sync_flushes_the_prefix_cache(shells, tiny, tmp_path):
    prompt = [5, 6, 7, 8]  # the one that `update` samples from
    with tiny_run(shells, tiny(), tmp_path, "actor.optim.lr=0.05") as run:
        update(run)
        assert run.rollout.generate(prompts(prompt), Sampling(6), 1).result()["cached_tokens"].tolist() == [3]
        run.rollout.load_weights(run.actor)
        batch = run.rollout.generate(prompts(prompt), Sampling(6), 1).result()
        group = run.rollout.generate(prompts([9, 8, 7, 6, 5], n=3), Sampling(2), 1).result()
        run.actor.export(tmp_path / "trained").result()
    assert batch["cached_tokens"].tolist() == [0]
    assert group["cached_tokens"].tolist() == [4, 4, 4], "a group's prompt should be computed once"
    expected = oracle_log_probs(oracle.load(tmp_path / "trained"), batch)
    torch.testing.assert_close(batch["rollout_log_probs"].values, expected, rtol=0, atol=1e-4)


def fail_halfway(worker):
    def once(method, *arguments):
        if (method, *arguments) == ("load", 2):
            del worker.engine.in_schedulers
            type(worker.engine).in_schedulers(worker.engine, "load", 2)
            arguments = (10**6,)  # a round that does not exist
        type(worker.engine).in_schedulers(worker.engine, method, *arguments)

    worker.engine.in_schedulers = once


def refuse_to_flush(worker):
    def once():
        del worker.engine.server.flush_cache
        return SimpleNamespace(success=False)

    worker.engine.server.flush_cache = once


@pytest.mark.parametrize(
    "placement", [[], pytest.param([separate(1, 2)], marks=pytest.mark.slow)], ids=["shared", "separate"]
)
def test_after_a_failed_sync_nothing_is_served_until_a_whole_one(shells, tiny, tmp_path, placement):
    with tiny_run(shells, tiny(), tmp_path, rollout(2), *placement) as run:
        for attempt, (fault, message) in enumerate(
            [(fail_halfway, "IndexError"), (refuse_to_flush, "refused to flush")]
        ):
            update(run)
            on_workers(run.rollout, fault)
            with pytest.raises(RunError, match=f"rollout worker 0(.|\n)*{message}"):
                run.rollout.load_weights(run.actor).result()
            with pytest.raises(RunError, match="serve nothing"):
                run.rollout.generate(prompts([5]), Sampling(6), 1).result()

            run.rollout.load_weights(run.actor)
            batch = run.rollout.generate(prompts([5], n=4), Sampling(6), 1).result()
            run.actor.export(tmp_path / f"trained{attempt}").result()
            expected = oracle_log_probs(oracle.load(tmp_path / f"trained{attempt}"), batch)
            torch.testing.assert_close(batch["rollout_log_probs"].values, expected, rtol=0, atol=1e-4)


def test_released_weights_are_sent_again_before_generating(shells, tiny, tmp_path):
    with tiny_run(shells, tiny(), tmp_path, "rollout.free_cache_engine=true") as run:
        update(run)  # the engine makes room for it, and no sync follows
        assert on_workers(run.rollout, lambda worker: worker.engine._released) == [{"weights", "kv_cache"}]
        batch = run.rollout.generate(prompts([5], n=4), Sampling(6), 1).result()
        torch.testing.assert_close(
            batch["rollout_log_probs"].values, run.actor.old_log_probs(batch).result()["old_log_probs"].values
        )


@pytest.mark.parametrize("placement", [["trainer.n_gpus_per_node=2"], [separate(2, 2)]], ids=["shared", "separate"])
def test_no_communicator_holds_a_device_twice(shells, tiny, tmp_path, placement):
    """gloo would forgive it, but NCCL does not."""
    with tiny_run(shells, tiny(), tmp_path, megatron("actor", tp=2), *placement) as run:
        sizes = on_workers(run.actor, lambda worker: worker.sender._link._backend.size())
        devices = {(role.pool, place.first_rank) for role in (run.actor, run.rollout) for place in role.group.places}
    assert sizes == [len(devices)] * 2


@pytest.mark.slow
def test_differing_nccl_settings_are_caught_at_start(shells, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("megaflow.run.cluster.nccl_environment", lambda config: {})  # so only SGLang sets them
    with pytest.raises(RunError, match=r"NCCL_CUMEM_ENABLE is (0 here but unset|unset here but 0)"):
        with tiny_run(shells, tiny(), tmp_path, separate(1, 1)):
            pass


def test_a_dead_engine_is_named_with_its_log(shells, tiny, tmp_path):
    import psutil

    with pytest.raises(RunError, match=r"rollout worker 0 .* died. Its log, .*rollout-0.log"):
        with tiny_run(shells, tiny(), tmp_path) as run:
            psutil.Process(
                on_workers(run.rollout, lambda worker: worker.engine.server.get_all_child_pids())[0][0]
            ).kill()
            run.rollout.generate(prompts([5]), Sampling(6), 1).result()


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_mixture_of_experts_with_tied_embeddings_samples_from_its_embedding(shells, tiny, tmp_path, family):
    model = tiny(family, tie_word_embeddings=True)
    with tiny_run(shells, model, tmp_path) as run:
        run.rollout.group.call(RolloutWorker.verify, model).result()
        batch = run.rollout.generate(prompts([5, 6, 7], n=4), Sampling(6), 1).result()
    expected = oracle_log_probs(oracle.load(model), batch)
    torch.testing.assert_close(batch["rollout_log_probs"].values, expected, rtol=0, atol=1e-4)
