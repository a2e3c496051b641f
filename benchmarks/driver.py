"""What the single controller costs: `.venv/bin/python benchmarks/driver.py`.

First the share of a quickstart step in which no model's worker is inside a call, which takes in the rewards too. Then
the driver's work on large batches: advantages and metrics, dealing to 128 DP shards through Ray's object store, and
collecting.
"""

import time
from typing import Any

import ray
import torch
from runs import seconds, started

from megaflow.algorithms.advantages import estimate_advantages
from megaflow.algorithms.kl import TokenRewards
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import AlgorithmConfig
from megaflow.packing.balance import balance
from megaflow.tracking.metrics import summary

SHARDS, TOKENS, SAMPLES = 128, 8192, 8


def clock_calls(shell: Any) -> None:
    """In a worker's process. The monotonic clock is the same for all processes of a machine."""
    worker, shell.calls = shell.worker, []

    def clocked(method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            began = time.monotonic()
            result = method(*arguments)
            shell.calls.append((began, time.monotonic()))
            return result

        return call

    for name in dir(worker):
        if hasattr(method := getattr(worker, name), "dispatch"):
            setattr(worker, name, clocked(method))


def idle_share(run: Any) -> str:
    shells = [shell for role in run.roles for shell in role.group._shells]
    ray.get([shell.__ray_call__.remote(clock_calls) for shell in shells])
    starts, prompts_for = [], run.feed.source.prompts_for
    run.feed.source.prompts_for = lambda step: starts.append(time.monotonic()) or prompts_for(step)
    run.setup.flow(run)
    first, last = starts[1], starts[-1]  # whole steps, without the warm-up and the export
    calls = sorted(call for own in ray.get([s.__ray_call__.remote(lambda s: s.calls) for s in shells]) for call in own)
    busy, reached = 0.0, first
    for began, ended in calls:
        busy += max(min(ended, last) - max(began, reached), 0)
        reached = max(reached, ended)
    step, idle = (last - first) / (len(starts) - 2), 1 - busy / (last - first)
    return f"of a step of {step:.2f} s, {idle * step * 1000:.0f} ms or {idle:.1%} are outside the workers' calls"


def large_step(responses: int) -> str:
    mask = Ragged(torch.ones(responses * TOKENS, dtype=torch.bool), [TOKENS] * responses)
    batch = Batch(prompts=Ragged.of([[group] * 512 for group in range(responses // SAMPLES)])).repeat(SAMPLES)
    batch = batch.join(
        responses=mask.like(mask.values.int()),
        response_mask=mask,
        rollout_log_probs=mask.like(mask.values.float()),
        score=torch.rand(responses),
        truncated=torch.zeros(responses, dtype=torch.bool),
        verdict=[{"score": 0.0}] * responses,
    )
    config = AlgorithmConfig("grpo")

    def step() -> None:
        scored = batch.join(TokenRewards(config)(batch)[0])
        scored = scored.join(estimate_advantages(scored, config))
        summary(scored, ())
        parts = balance(scored, SHARDS)
        shards = ray.get([ray.put(shard) for shard in scored.tensors().split(parts)])
        Batch.merge([shard.only("rollout_log_probs") for shard in shards], parts)

    taken = seconds(step, repeats=2)
    return f"{responses} responses of {TOKENS} tokens: {taken:.2f} s, {taken / responses / TOKENS * 1e9:.0f} ns a token"


def main() -> None:
    with started("trainer.total_training_steps=6") as run:
        results = [idle_share(run), *map(large_step, (1024, 2048, 4096, 8192))]
    print(*results, sep="\n")


if __name__ == "__main__":
    main()
