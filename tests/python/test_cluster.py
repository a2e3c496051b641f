"""`megaflow.Cluster`'s two clients, against transformers with AdamW."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import megaflow
from megaflow import RunError, UserError
from tests.support import oracle
from tests.support.runs import on_workers

pytestmark = pytest.mark.usefixtures("warm")

LR = 1e-3
ADAM = dict(betas=(0.8, 0.95), eps=1e-5, weight_decay=0.1)
CLIP = 0.5
OPTIM = {"actor.optim": ADAM | {"clip_grad": CLIP}, "actor.ppo_max_token_len_per_gpu": 48}


def weighted_rows(seed, count):
    """They share their first tokens, and their weights have either sign, or are 0."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        tokens = [5, 6, 7, *(generator.randrange(101) for _ in range(generator.randint(1, 20)))]
        weights = [generator.choice([0, 1, generator.gauss(0, 1)]) for _ in tokens]
        rows.append({"tokens": tokens, "weights": weights})
    return rows


def log_probs(model, tokens, temperature=1.0):
    return oracle.score(model, tokens[:1], tokens[1:], temperature)[0]


def cross_entropy(model, rows):
    return -sum(torch.tensor(row["weights"][1:]).float() @ log_probs(model, row["tokens"]) for row in rows)


def adam_step(model, optimizer):
    norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP))
    optimizer.step()
    optimizer.zero_grad()
    return norm


def assert_exported(folder, model):
    torch.testing.assert_close(oracle.as_saved(oracle.load(folder)), oracle.as_saved(model), atol=1e-5, rtol=0)


def assert_sampled_by(model, prompt, sample):
    expected = oracle.score(model, prompt, sample.tokens, sample.temperature)[0]
    torch.testing.assert_close(torch.tensor(sample.log_probs), expected.detach(), atol=1e-4, rtol=0)


def layout(**sizes):
    return {f"actor.megatron.{name}_parallel_size": size for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        pytest.param("llama", layout(tensor_model=2), id="tp2"),
        pytest.param("llama", {"placement.pools": {"actor": 2, "rollout": 1}}, id="dp2"),
        pytest.param("llama", layout(pipeline_model=2), id="pp2", marks=pytest.mark.slow),
        pytest.param("llama", layout(context=2), id="cp2", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", layout(expert_model=2), id="ep2", marks=pytest.mark.slow),
        pytest.param(
            "llama",
            layout(pipeline_model=2, virtual_pipeline_model=2) | {"placement.pools": {"actor": 4, "rollout": 1}},
            id="vpp2-dp2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_gradients_add_up_until_the_step(tiny, tmp_path, family, keys):
    folder = tiny(family, tie_word_embeddings=True, num_hidden_layers=4)
    model = oracle.load(folder)
    optimizer = oracle.adamw(model, LR, **ADAM)
    with megaflow.Cluster({"model.path": folder} | OPTIM | keys) as cluster:
        for step in range(2):
            # The second call has one row, so that some DP rank gets none.
            calls = [weighted_rows(step, 7), weighted_rows(step + 10, 1)]
            losses = [cluster.trainer.forward_backward(rows, loss="cross_entropy") for rows in calls]
            stepped = cluster.trainer.optim_step(lr=LR)
            for rows, loss in zip(calls, losses, strict=True):
                expected = cross_entropy(model, rows)
                expected.backward()
                assert loss.result()["loss"] == pytest.approx(expected.item(), rel=1e-5, abs=1e-4)
            assert stepped.result()["grad_norm"] == pytest.approx(adam_step(model, optimizer), rel=1e-4)
        cluster.trainer.export(tmp_path)  # an empty folder, and closing has to wait for it
    assert_exported(tmp_path, model)


def test_the_sampler_changes_its_weights_at_a_sync_and_at_no_other_time(tiny, tmp_path):
    prompts = [[3, 4, 5], np.array([9, 8])]
    before = oracle.load(tiny())
    keys = {"model.path": tiny(), "rollout.deterministic": True, "actor.megatron.grad_offload": True} | OPTIM
    with megaflow.Cluster(keys) as cluster:
        groups = cluster.sampler.sample(prompts, n=4, max_tokens=6, temperature=0.7).result()
        assert [len(group) for group in groups] == [4, 4]
        assert len({tuple(sample.tokens) for sample in groups[0]}) > 1
        for prompt, group in zip(prompts, groups, strict=True):
            for sample in group:
                assert_sampled_by(before, list(prompt), sample)
                assert not sample.truncated or len(sample.tokens) == 6

        rows = weighted_rows(0, 4)
        cluster.trainer.forward_backward(rows)
        # The sampler's turn takes the gradients off the device, and they have to come back.
        [again] = cluster.sampler.sample(prompts[:1], n=4, max_tokens=6, temperature=0.7).result()
        assert [sample.tokens for sample in again] != [sample.tokens for sample in groups[0]]
        cluster.trainer.optim_step(lr=0.01)
        [[unsynced]] = cluster.sampler.sample(prompts[:1], max_tokens=6).result()
        cluster.sync_weights()
        [[synced]] = cluster.sampler.sample(prompts[:1], max_tokens=6).result()
        [by_trainer] = cluster.trainer.forward([{"tokens": prompts[0] + synced.tokens}]).result()
        cluster.trainer.export(tmp_path / "new/model").result()

        [[greedy]] = cluster.sampler.sample(prompts[:1], max_tokens=6, temperature=0).result()
        stop = cluster.tokenizer.decode(greedy.tokens[:2])
        [[stopped]] = cluster.sampler.sample(prompts[:1], max_tokens=6, temperature=0, stop=stop).result()
        assert (stopped.tokens, stopped.truncated) == (greedy.tokens[:2], False)

    after = oracle.load(tiny())
    cross_entropy(after, rows).backward()
    adam_step(after, oracle.adamw(after, 0.01, **ADAM))
    torch.testing.assert_close(oracle.load(tmp_path / "new/model").state_dict(), after.state_dict(), atol=1e-4, rtol=0)
    assert (unsynced.weights_version, synced.weights_version) == (0, 1)
    assert_sampled_by(before, prompts[0], unsynced)
    assert_sampled_by(oracle.load(tmp_path / "new/model"), prompts[0], synced)
    assert by_trainer[0] == 0 and by_trainer[3:] == pytest.approx(synced.log_probs, abs=1e-4)


def test_the_policy_losses_take_each_rows_temperature(tiny):
    model = oracle.load(tiny())
    generator = random.Random(0)
    rows = []
    for row, temperature in zip(weighted_rows(1, 4), [0.6, 1, 0.6, 1.5], strict=True):
        own = log_probs(model, row["tokens"], temperature).tolist()
        old = [0, *(value + generator.gauss(0, 0.3) for value in own)]
        rows.append(dict(tokens=row["tokens"], advantages=row["weights"], log_probs=old, temperature=temperature))
    with megaflow.Cluster({"model.path": tiny()}) as cluster:
        for loss, clip in ("importance_sampling", torch.inf), ("ppo", 0.2):
            expected = 0
            for row in rows:
                old, advantages = (torch.tensor(row[name][1:]).float() for name in ("log_probs", "advantages"))
                ratios = (log_probs(model, row["tokens"], row["temperature"]) - old).exp()
                expected -= torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).sum()
            norm = torch.nn.utils.get_total_norm(torch.autograd.grad(expected, list(model.parameters())))
            assert cluster.trainer.forward_backward(rows, loss).result()["loss"] == pytest.approx(expected.item(), 1e-4)
            assert cluster.trainer.optim_step(lr=0).result()["grad_norm"] == pytest.approx(float(norm), rel=1e-4)


def test_a_mistake_raises_at_once_and_costs_nothing(tiny, tmp_path):
    good = {"tokens": [1, 2, 3], "weights": [0, 1, 1]}
    (tmp_path / "used").mkdir()
    (tmp_path / "used/mine.txt").write_text("mine")
    with megaflow.Cluster({"model.path": tiny(), "rollout.max_model_len": 40} | OPTIM) as cluster:
        trainer, sampler = cluster.trainer, cluster.sampler
        with pytest.raises(UserError, match="call forward_backward first"):
            trainer.optim_step()
        trainer.forward_backward([good])
        for rows, cause in [
            (good, "rows should be a list"),
            ([], "rows is empty"),
            ([good, [1, 2]], r"rows\[1\] should be a dict"),
            ([{"tokens": [1, 2]}], "has no 'weights'"),
            ([good | {"advantages": [0, 1, 1]}], "'advantages', which this loss would not read"),
            ([good | {"weights": [1, 1]}], "each of the 3 tokens, not 2"),
            ([good | {"weights": [0, 1, float("nan")]}], "not finite"),
            ([good | {"tokens": [1, 2, 10**6]}], "token id 1000000"),
            ([good | {"tokens": [1, -100, 3]}], "token id -100"),
            ([good | {"tokens": "abc"}], "list of token ids"),
            ([good | {"tokens": [1.0, 2.5, 3.0]}], "list of token ids"),
            ([good | {"temperature": 0}], "at least 0.01"),
            ([{"tokens": [1], "weights": [1]}], "at least 2 tokens"),
            ([{"tokens": [1] * 49, "weights": [1] * 49}], "raise actor.ppo_max_token_len_per_gpu"),
        ]:
            with pytest.raises(UserError, match=cause):
                trainer.forward_backward(rows)
        for call, cause in [
            (lambda: trainer.forward_backward([good], loss="mse"), "one of cross_entropy"),
            (lambda: trainer.optim_step(lr=-1), "lr should be"),
            (lambda: trainer.export(tmp_path / "used"), "is in use"),
            (lambda: trainer.export(tmp_path / "a", adapter=tmp_path / "b"), "no adapters"),
            (lambda: sampler.sample([1, 2], max_tokens=4), r"prompts\[0\] should be a list of token ids"),
            (lambda: sampler.sample(["Hello"], max_tokens=4), "list of token ids"),
            (lambda: sampler.sample([[]], max_tokens=4), "is empty"),
            (lambda: sampler.sample([[1]], n=0, max_tokens=4), "n should be"),
            (lambda: sampler.sample([[1]], max_tokens=40), "rollout.max_model_len=40"),
            (lambda: sampler.sample([[1]], max_tokens=4, top_p=2), "from 0 to 1"),
            (lambda: sampler.sample([[1]], max_tokens=4, stop=["a"] * 33), "up to 32"),
        ]:
            with pytest.raises(UserError, match=cause):
                call()
        queue_is_free = threading.Event()
        trainer.pool.queue.submit(queue_is_free.wait, 30)
        trainer.export(tmp_path / "twice")
        with pytest.raises(UserError, match="still exporting"):
            trainer.export(tmp_path / "twice")
        queue_is_free.set()
        trainer.forward_backward([good | {"weights": [0, 0, 0]}])
        model = oracle.load(tiny())
        norm = torch.nn.utils.get_total_norm(
            torch.autograd.grad(cross_entropy(model, [good]), list(model.parameters()))
        )
        assert trainer.optim_step(lr=0).result()["grad_norm"] == pytest.approx(float(norm), rel=1e-4)

        trainer.forward_backward([good | {"weights": [0, 3e38, 3e38]}])
        with pytest.raises(FloatingPointError, match="weights are unchanged"):
            trainer.optim_step().result()
        trainer.forward_backward([good])
        assert trainer.optim_step().result()["grad_norm"] == pytest.approx(float(norm), rel=1e-4)
    assert (tmp_path / "used/mine.txt").read_text() == "mine"
    for call in lambda: trainer.forward([good]), lambda: sampler.sample([[1]], max_tokens=1), cluster.sync_weights:
        with pytest.raises(UserError, match="closed"):
            call()


def test_no_step_is_taken_on_what_a_failed_call_has_left(tiny, tmp_path):
    def run():
        cluster = megaflow.Cluster({"model.path": tiny()})
        try:
            trainer = cluster.trainer
            trainer.forward_backward(weighted_rows(0, 2)).result()
            on_workers(trainer, lambda worker: setattr(worker.engine, "head", None))
            failing = trainer.forward_backward(weighted_rows(1, 2))
            errors = failing.exception(), trainer.optim_step().exception()
            trainer.export(tmp_path / "rescued").result()
            return *errors, trainer.updates_on_ranks().result()
        finally:
            cluster.close()

    failure, of_step, updates = ThreadPoolExecutor(1).submit(run).result()
    assert isinstance(failure, RunError) and "actor worker 0" in str(failure)
    assert "an earlier call to the trainer has failed" in str(of_step) and updates == [0]


def test_a_failure_that_nobody_waits_for_fails_the_sync_the_export_and_the_closing(tiny, tmp_path):
    with pytest.raises(RunError, match="actor worker 0"), megaflow.Cluster({"model.path": tiny()}) as cluster:
        on_workers(cluster.trainer, lambda worker: setattr(worker.engine, "head", None))
        cluster.trainer.forward_backward(weighted_rows(0, 2))
        cluster.trainer.optim_step()
        later = cluster.sync_weights(), cluster.trainer.export(tmp_path / "stale")
    assert all("an earlier call to the trainer has failed" in str(call.exception()) for call in later)
    assert not (tmp_path / "stale").exists()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_closing_does_not_wait_for_the_peers_of_a_rank_that_failed(tiny):
    def break_the_second_rank(worker):
        if worker.place.index == 1:
            worker.engine.head = None

    keys = {"model.path": tiny(), "trainer.n_gpus_per_node": 2} | layout(tensor_model=2)
    with megaflow.Cluster(keys) as cluster:
        on_workers(cluster.trainer, break_the_second_rank)
        assert "actor worker 1" in str(cluster.trainer.forward_backward(weighted_rows(0, 2)).exception())


def test_adapters_train_and_reach_the_sampler(tiny, tmp_path):
    with megaflow.Cluster({"model.path": tiny(), "model.lora.rank": 4}) as cluster:
        with pytest.raises(UserError, match="separate folders"):
            cluster.trainer.export(tmp_path / "outer", adapter=tmp_path / "outer/adapter")
        for seed in range(2):
            cluster.trainer.forward_backward(weighted_rows(seed, 3))
        cluster.trainer.optim_step(lr=0.05)
        cluster.sync_weights()
        [[sample]] = cluster.sampler.sample([[3, 4]], max_tokens=5).result()
        cluster.trainer.export(tmp_path / "merged", adapter=tmp_path / "adapter").result()
    import peft

    assert_sampled_by(peft.PeftModel.from_pretrained(oracle.load(tiny()), tmp_path / "adapter"), [3, 4], sample)
    with pytest.raises(AssertionError):
        assert_sampled_by(oracle.load(tiny()), [3, 4], sample)
