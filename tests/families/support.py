"""What several tests of families share."""

from functools import cache

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from megaflow.cluster.shell import Place
from megaflow.engines.megatron.engine import Engine
from megaflow.inference.worker import RolloutWorker
from megaflow.models.hub import Model
from megaflow.sampling.messages import Sampling
from megaflow.trainer import worker as trainer_worker
from tests.rollout.support import oracle_log_probs, prompts
from tests.support import oracle
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics, tiny_run, write_rows
from tests.support.trees import episode_trees
from tests.training.harness import (
    train_oracle,
)


def tensors_in(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def _export(model, case, target):
    trainer_worker._EXPORT_BUCKET_BYTES = 20_000  # so that a tensor's sections arrive in different rounds
    worker = trainer_worker.TrainerWorker(Place(dist.get_rank(), 0, 0, 1, "cpu", "127.0.0.1", 1))
    worker.engine = Engine(model, case.config, case.dtype)
    worker.export(target)


def export(source, case, target, head="language"):
    run_ranks(case.world, _export, Model.find(str(source), head), case, target)
    return target


# Longer than every window, and than a chunk of the delta net.
LONG_PROMPT = [3 + 7 * n % 90 for n in range(70)]
KEYS = ["data.max_prompt_length=80", "actor.ppo_max_token_len_per_gpu=128", "trainer.total_training_steps=2"]


def rollout(tp=1, ep=1, dp=1):
    return f"rollout={{tensor_model_parallel_size:{tp},expert_parallel_size:{ep},data_parallel_size:{dp}}}"


def assert_no_gap(rows):
    assert all(row["actor/grad_norm"] > 0 for row in rows)
    assert all(row["training/rollout_logprob_gap"] < 1e-4 for row in rows)


def train_and_compare(shells, model, folder, *overrides):
    """After GRPO, SGLang has to hold what its own loader makes of the export, and to sample as transformers does."""
    rows = write_rows(folder / "long.jsonl", ["1+1=", "2+2=", "7", "12345" * 15])  # the longest sets SGLang's context
    with tiny_run(shells, model, folder, f"data.train_files={rows}", *KEYS, *overrides) as run:
        run.setup.flow(run)
        run.rollout.load_weights(run.actor).result()
        # Groups, a prompt that continues a cached one, and a lone request, for which other DP groups have no work.
        batches = [prompts(LONG_PROMPT, [5, 6], n=3), prompts([*LONG_PROMPT, 9, 8, 7], [4], [6] * 11), prompts([9, 9])]
        sampled = [run.rollout.generate(batch, Sampling(10), 1).result() for batch in batches]
        run.rollout.group.call(RolloutWorker.verify, folder / "run/final").result()
    assert_no_gap(read_metrics(folder / "run"))
    trained = oracle.load(folder / "run/final")
    for batch in sampled:
        torch.testing.assert_close(
            batch["rollout_log_probs"].values, oracle_log_probs(trained, batch), rtol=0, atol=1e-5
        )
    return sampled


TREES = [episode_trees(seed, episodes=2, calls=4) for seed in range(3)]
RECOMPUTE = dict(recompute_granularity="full")


@cache
def on_trees(folder):
    return train_oracle(folder, TREES)
