"""The memory of an 8B model's weights, gradients and optimizer state, with and without LoRA, with no GPU.

    NULL_GPU_MODE=count launch/null-gpu.sh python benchmarks/lora_memory.py

It is what stays on the card after two updates. Full training does not fit one card, so its four ranks are added up.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from long_sequences import RECOMPUTE, measure
from null_gpu_recipes import GIB, planned_ranks

SETTING = [RECOMPUTE, "actor.megatron.recompute_logits=true", "actor.ppo_max_token_len_per_gpu=16384"]
JOBS = {
    "Full training, on 4 cards": [
        "model.lora.rank=0",
        "trainer.n_gpus_per_node=4",
        "actor.megatron={tensor_model_parallel_size:2,pipeline_model_parallel_size:2}",
    ],
    "Rank 32": [],
    "Rank 64": ["model.lora.rank=64"],
}


def main() -> None:
    print("| Job | Weights, gradients and state GiB | Share | A card's peak GiB | Plan GiB |\n|---|---|---|---|---|")
    in_full = 0
    for name, words in JOBS.items():
        held = peak = 0
        for rank, planned in planned_ranks("grpo_8b_lora", [*SETTING, *words]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                its_peak, resting = process.submit(measure, rank).result()
            held += resting * rank.layout.tp
            peak = max(peak, its_peak)
            expected = planned
        in_full = in_full or held
        print(
            f"| {name} | {held / GIB:.1f} | {held / in_full:.1%} | {peak / GIB:.1f} | {expected / GIB:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
