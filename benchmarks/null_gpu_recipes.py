"""What each GPU recipe asks of its host and of its card's memory, at real shapes, with no GPU.

    NULL_GPU_MODE=count launch/null-gpu.sh python benchmarks/null_gpu_recipes.py [RECIPE ...] [key=value ...]

One process plays a rank of the first or the last pipeline stage, on its share of ragged mini-batches. Host time is this
machine's CPU time. GPU time is not measured: it is the rank's FLOPs at 600 TFLOP/s.
"""

import argparse
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megaflow.algorithms.aggregation import Aggregation, Loss
from megaflow.algorithms.losses import policy_loss, value_loss
from megaflow.batch import Batch, Ragged
from megaflow.config.load import load_config
from megaflow.config.schema import Config
from megaflow.models.flops import Work, pair_cost, training_passes
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec
from megaflow.packing.balance import PackLimits, balance, pack
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.weights.layout import TrainLayout

RECIPES = [
    "grpo_0.5b",
    "grpo_8b_lora",
    "ppo_8b",
    "grpo_32b",
    "grpo_32b_32k",
    "grpo_30b_a3b",
    "grpo_35b_a3b",
    "ppo_70b",
    "grpo_671b",
]
SHAPES = Path(__file__).parents[1] / "tests/planning/shapes"
GPU_FLOPS = 600e12
MOST_DENSE_WAITS = 2
MOST_RESERVED = 1.05  # of the allocated peak
GIB = 2**30


class Rank(NamedTuple):
    config: Config
    role: FrozenModel
    model: Model
    layout: TrainLayout
    stage: int

    @property
    def layers(self) -> int:
        return self.layout.stage_layers(self.model.spec.layers)[self.stage]


class Pass(NamedTuple):
    """Each figure but the two peaks is for one micro-batch."""

    name: str
    tokens: float
    launches: float
    waits: float
    host_s: float
    gpu_s: float
    allocated: int
    reserved: int


def ragged_share(rank: Rank, seed: int) -> Batch:
    """Return a replica's rows of a mini-batch, whose lengths are spread evenly from an eighth of their limits up."""
    config = rank.config
    generator = torch.Generator().manual_seed(seed)

    def tokens(count: int, limit: int) -> Ragged:
        lengths = torch.randint(limit // 8, limit + 1, (count,), generator=generator).tolist()
        return Ragged(torch.randint(1000, (sum(lengths),), generator=generator, dtype=torch.int32), lengths)

    keys = rank.role.keys(config) if isinstance(rank.role, TrainedModel) else config.actor
    batch = Batch(prompts=tokens(keys.ppo_mini_batch_size, config.data.max_prompt_length)).repeat(config.rollout.n)
    responses = tokens(len(batch), config.data.max_response_length)
    batch = batch.join(responses=responses, response_mask=responses.like(responses.values >= 0))
    return batch.select(balance(batch, rank.layout.dp, config.model.share_prompts, pair_cost(rank.model.spec))[0])


def with_loss(rank: Rank, batch: Batch) -> tuple[Batch, Loss]:
    columns = "advantages", "old_log_probs", "ref_log_probs", "rollout_log_probs", "values", "returns"
    zeros = batch["responses"].like(torch.zeros(len(batch["responses"].values)))
    loss = policy_loss if rank.model.spec.head == "language" else value_loss
    aggregate = Aggregation.over(batch["response_mask"])
    keys = rank.role.keys(rank.config)
    return batch.join(**dict.fromkeys(columns, zeros)), partial(loss, config=keys, aggregate=aggregate)


def forward_flops_of(rank: Rank, work: Work) -> float:
    """Count this rank's FLOPs in a forward pass of this size."""
    spec = rank.model.spec
    stages = rank.layout.stage_of_layer(spec.layers)
    own = tuple(layer for layer, its in zip(spec.layer_specs, stages, strict=True) if its == rank.stage)
    stage: ModelSpec = replace(spec, layers=rank.layers, layer_specs=own)
    has_head = rank.stage == rank.layout.pp - 1
    if not has_head:
        work = work._replace(trained=0)
    return work.flops(stage) / (rank.layout.tp * rank.layout.cp)


def measure_pass(name: str, rank: Rank, limits: PackLimits, run: Callable[[Batch], Any], repeats: int) -> Pass:
    """The peaks are over all mini-batches. The rest is the median one's, after a first that compiles the kernels."""
    from null_gpu.counters import counting

    from megaflow.engines.megatron.packing import Pack

    torch.cuda.reset_peak_memory_stats()
    totals = []
    for seed in range(1 + repeats):
        batch = ragged_share(rank, seed)
        with counting() as used:
            began = time.process_time()
            run(batch)
            host_s = time.process_time() - began
        parts = batch.split(pack(batch, replace(limits, max_tokens=limits.max_tokens * rank.layout.cp)))
        work = Work.total(Pack.of(part, limits.share_prompts, 1).work for part in parts)
        gpu_s = forward_flops_of(rank, work) * (training_passes(rank.model.spec) if name == "update" else 1) / GPU_FLOPS
        totals.append([total / len(parts) for total in (work.tokens, used.launches, used.waits, host_s, gpu_s)])
    medians = map(statistics.median, zip(*totals[1:], strict=True))
    return Pass(name, *medians, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


def measure(rank: Rank, repeats: int) -> tuple[list[Pass], int]:
    """Return the role's passes, and the bytes that the rank has pinned once it has left the device."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    from lone_rank import play_rank
    from null_gpu.counters import read_counters

    from megaflow.engines.megatron.engine import Engine

    config = rank.config
    keys = rank.role.keys(config)
    is_trained = isinstance(rank.role, TrainedModel)
    play_rank(rank.stage * rank.layout.stage_size, rank.layout.world)
    engine = Engine(rank.model, keys.megatron, torch.bfloat16, keys.optim if is_trained else None)
    limits = PackLimits(rank.role.max_tokens(config), share_prompts=config.model.share_prompts)
    passes = []
    if is_trained:

        def update(batch: Batch) -> None:
            engine.train(*with_loss(rank, batch), limits, keys.optim.lr)

        passes.append(measure_pass("update", rank, limits, update, repeats))

    engine.reside(weights=True, state=False)
    is_actor = rank.role.name == "actor"
    forward = replace(limits, max_tokens=config.rollout.log_prob_max_token_len_per_gpu) if is_actor else limits
    passes.append(measure_pass("forward", rank, forward, partial(engine.infer, limits=forward), repeats))
    engine.reside(weights=False, state=False)
    return passes, read_counters().pinned_bytes


def is_fullest(rank: Rank, measured: Pass) -> bool:
    """A role's memory is planned and bounded at its peak. A trained role's forward pass lies far below that."""
    return measured.name == "update" or not isinstance(rank.role, TrainedModel)


def misses(rank: Rank, measured: Pass) -> Iterator[str]:
    if measured.host_s >= measured.gpu_s:
        yield "host time"
    if measured.waits > MOST_DENSE_WAITS + (rank.layers if rank.layout.ep > 1 else 0):
        yield "waits"
    if is_fullest(rank, measured) and measured.reserved > MOST_RESERVED * measured.allocated:
        yield "reserved memory"


def planned_ranks(recipe: str, overrides: list[str]) -> Iterator[tuple[Rank, float]]:
    """Yield the first and last stage of each role, with the plan's bytes for that role's fullest stage at work."""
    from megaflow.preflight.review import review

    shape = SHAPES / load_config(recipe).model.path.partition("/")[2]
    without_data = ["data={train_files:null,val_files:null}", "trainer.test_freq=-1"]
    found = review(load_config(recipe, [f"model.path={shape}", *without_data, *overrides]), is_plan=True)
    if not found.has_valid_layouts:
        raise SystemExit("\n".join(found.faults))
    for name, role in found.roles.items():
        if isinstance(role, FrozenModel):
            layout = TrainLayout.of(role.megatron(found.config), found.placement.size(name))
            for stage in sorted({0, layout.pp - 1}):
                yield Rank(found.config, role, found.models[name], layout, stage), sum(found.budget._at_work(role))


def row(recipe: str, rank: Rank, measured: Pass, planned: float, pinned: int) -> str:
    has_plan = is_fullest(rank, measured)
    cells = [
        f"`{recipe}`",
        f"{rank.role.name}'s {measured.name}",
        f"{rank.stage + 1} of {rank.layout.pp}",
        f"{measured.tokens:,.0f}",
        f"{measured.launches:,.0f}",
        f"{measured.waits:.1f}",
        f"{measured.host_s * 1000:.0f}",
        f"{measured.gpu_s * 1000:.0f}",
        f"{measured.allocated / GIB:.1f}",
        f"{measured.reserved / measured.allocated - 1:+.1%}",
        f"{planned / GIB:.1f}" if has_plan else "",
        f"{pinned / GIB:.1f}" if has_plan else "",
        ", ".join(f"FAIL: {miss}" for miss in misses(rank, measured)) or "pass",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="RECIPE | key=value", help="by default, every GPU recipe as it is")
    parser.add_argument("--role", choices=["actor", "critic", "ref"], help="by default, all that the recipe has")
    parser.add_argument("--repeats", type=int, default=3, help="timed mini-batches, after one of warm-up")
    arguments = parser.parse_intermixed_args()
    if os.environ.get("NULL_GPU_MODE") != "count":
        parser.error("run this under `NULL_GPU_MODE=count launch/null-gpu.sh`")
    overrides = [word for word in arguments.words if "=" in word]
    recipes = [word for word in arguments.words if "=" not in word] or RECIPES

    titles = ["Recipe", "Pass", "Stage", "Tokens", "Launches", "Waits", "Host ms", "Estimated GPU ms"]
    titles += ["Allocated GiB", "Reserved", "Plan GiB", "Pinned GiB", "Bounds"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}", flush=True)
    failures = 0
    for recipe in recipes:
        for rank, planned in planned_ranks(recipe, overrides):
            if arguments.role not in (None, rank.role.name):
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                passes, pinned = process.submit(measure, rank, arguments.repeats).result()
            for measured in passes:
                print(row(recipe, rank, measured, planned, pinned), flush=True)
                failures += any(misses(rank, measured))
    if failures:
        raise SystemExit(f"{failures} passes are outside the bounds")


if __name__ == "__main__":
    main()
