"""The actor's memory for sequences of the greatest length, at real shapes, with no GPU.

    NULL_GPU_MODE=count launch/null-gpu.sh python benchmarks/long_sequences.py

One process plays a rank of the first or the last pipeline stage. Activations are the peak, less what stays
between updates.
"""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from null_gpu_recipes import GIB, SHAPES, Rank, planned_ranks, with_loss

from megaflow.batch import Batch, Ragged
from megaflow.config.load import read_settings
from megaflow.packing.balance import PackLimits

PROMPT_TOKENS = 512
RECOMPUTE = "actor.megatron.override_transformer_config.recompute_granularity=full"


def job(model: str, tokens: int, nodes: int, *others: str) -> list[str]:
    lengths = f"data={{max_prompt_length:{PROMPT_TOKENS},max_response_length:{tokens - PROMPT_TOKENS}}}"
    return [f"model.path={SHAPES / model}", lengths, f"trainer={{nnodes:{nodes},n_gpus_per_node:8}}", *others]


def at_cp(tp: int, cp: int, tokens: int) -> list[str]:
    sizes = f"actor.megatron={{tensor_model_parallel_size:{tp},context_parallel_size:{cp}}}"
    return [sizes, f"actor.ppo_max_token_len_per_gpu={tokens // cp}"]


def first_suggestion(model: str) -> list[str]:
    """Return a job of 32k responses with no layout of its own, and what `plan` suggests first."""
    from megaflow.planning.facts import facts_of
    from megaflow.preflight.review import review

    words = job(model, 32768 + PROMPT_TOKENS, 4, "data={train_files:null,val_files:null}", "trainer.test_freq=-1")
    loaded = read_settings("grpo_0.5b", words)
    overrides = facts_of(review(loaded.config, is_plan=True), given=loaded.translation.given)["layouts"][0]
    print(f"{model}: {' '.join(overrides)}", flush=True)
    return words + overrides


def full_micro_batches(rank: Rank) -> Batch:
    """Return enough rows to fill the budget of as many micro-batches as the pipeline holds at once."""
    longest = PROMPT_TOKENS + rank.config.data.max_response_length
    room = rank.role.longest_sequence(rank.config)
    lengths = [longest] * (room // longest) + [room % longest] * (room % longest > PROMPT_TOKENS)
    lengths *= rank.layout.pp
    prompts = Ragged.of([[row] * PROMPT_TOKENS for row in range(len(lengths))])
    responses = Ragged.of([[1] * (length - PROMPT_TOKENS) for length in lengths])
    return Batch(prompts=prompts, responses=responses, response_mask=responses.like(responses.values > 0))


def measure(rank: Rank) -> tuple[int, int]:
    """Return the peak of the second update, and the bytes that stay after it."""
    warnings.simplefilter("ignore")
    from lone_rank import play_rank

    from megaflow.engines.megatron.engine import Engine

    keys = rank.config.actor
    play_rank(rank.stage * rank.layout.stage_size, rank.layout.world)
    engine = Engine(rank.model, keys.megatron, torch.bfloat16, keys.optim)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        engine.train(*with_loss(rank, full_micro_batches(rank)), PackLimits(rank.role.max_tokens(rank.config)), 0)
    return torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()


def main() -> None:
    jobs = {
        "Qwen3-8B, 32k": job("Qwen3-8B", 32768, 2, *at_cp(4, 1, 32768)),
        "The same": job("Qwen3-8B", 32768, 2, *at_cp(4, 4, 32768)),
        "Qwen3-8B, 128k, recomputed": job("Qwen3-8B", 131072, 1, *at_cp(2, 4, 131072), RECOMPUTE),
        **{f"{model}, 32k, as suggested": first_suggestion(model) for model in ("Qwen3-32B", "Qwen3-30B-A3B")},
    }
    print("| Job | Layout | Stage | Activations GiB | Peak GiB | Plan GiB |\n|---|---|---|---|---|---|")
    for name, words in jobs.items():
        for rank, planned in planned_ranks("grpo_0.5b", words):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak, resting = process.submit(measure, rank).result()
            layout = rank.layout
            sizes = f"TP {layout.tp} CP {layout.cp} PP {layout.pp} EP {layout.ep} DP {layout.dp}"
            figures = " | ".join(f"{size / GIB:.1f}" for size in (peak - resting, peak, planned))
            print(f"| {name} | {sizes} | {rank.stage + 1} of {layout.pp} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
