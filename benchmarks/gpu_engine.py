"""The training engine on one GPU, beside transformers with SDPA: `launch/gpu.sh 'engine-*'`.

A step is forward, backward, clipping and AdamW, on a random model in bf16. megaflow also keeps fp32 gradients and
master weights, and transformers makes logits for the responses only.
Tokens are counted as if every row had its prompt; MFU counts only the FLOPs that a side needs.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from passes import Ours, Transformers, Work

from megaflow.data.balance import PackLimits
from megaflow.models.flops import forward_flops
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec

MODELS: dict[str, dict[str, Any]] = {
    # Qwen2.5-1.5B.
    "dense": {
        "model_type": "qwen2",
        "num_hidden_layers": 28,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    # Eight of Qwen3-8B's layers.
    "8b": {
        "model_type": "qwen3",
        "num_hidden_layers": 8,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    # A quarter of Qwen3-30B-A3B's layers, with the 16 experts, and the rows for each, that a rank has at EP 8.
    "moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 16,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
}
SMALL_SIZES = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 128, "head_dim": 16, "vocab_size": 256}
MAX_TOKENS = 16384
# transformers may run out of memory, and stops there. So the longest rows come last.
WORK = {
    "64 x (256 + 768)": Work(64, 256, 1, 768),
    "10 x (1,024 + 8 x 256)": Work(10, 1024, 8, 256),
    "4 x (512 + 7,680)": Work(4, 512, 1, 7680),
    "2 x (512 + 15,872)": Work(2, 512, 1, 15872),
}
SMALL_WORK = {"no shared prompts": Work(2, 4, 1, 6), "shared prompts": Work(1, 8, 3, 4)}
WARM_UP_STEPS = 2


class Result(NamedTuple):
    loss: float
    norm: float
    seconds: float
    peak_bytes: int


def save_random_model(folder: Path, shape: dict[str, Any]) -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.for_model(**shape)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def measure(folder: Path, side: str, works: list[Work], vocab: int, steps: int) -> list[Result]:
    on_gpu = torch.cuda.is_available()
    if side == "megaflow":
        trainer = Ours(folder, torch.bfloat16, PackLimits(MAX_TOKENS))
    else:  # twice the tokens would not leave room for its logits
        trainer = Transformers(folder, torch.bfloat16, MAX_TOKENS // 2, full_logits=False)
    results = []
    for work in works:
        batch = work.batch(vocab)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        times = []
        for _ in range(WARM_UP_STEPS + steps):
            began = time.perf_counter()
            try:
                loss = trainer.backward(batch)
                norm = trainer.update()
            except torch.OutOfMemoryError:
                if side == "megaflow":
                    raise
                return results
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        peak_bytes = torch.cuda.max_memory_allocated() if on_gpu else 0
        results.append(Result(loss, norm, statistics.median(times[WARM_UP_STEPS:]), peak_bytes))
    return results


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def report(name: str, spec: ModelSpec, work: Work, ours: Result, theirs: Result | None, peak_rate: float) -> None:
    sides = [("megaflow", ours, work.samples)]
    if theirs is None:
        print(f"{name}: transformers ran out of memory")
    elif abs(ours.loss / theirs.loss - 1) <= 0.002 and abs(ours.norm / theirs.norm - 1) <= 0.05:
        print(f"{name}: megaflow is {theirs.seconds / ours.seconds:.2f} times as fast")
        sides.append(("transformers", theirs, 1))
    else:
        raise SystemExit(f"{name}: the two disagree on the loss or the gradient's norm: {ours}, {theirs}")
    rows = work.prompts * work.samples
    tokens = rows * (work.prompt_tokens + work.response_tokens)
    for side, result, sharing in sides:
        responses = [work.response_tokens] * sharing
        flops = 3 * forward_flops(spec, work.prompt_tokens, responses, sum(responses)) * rows / sharing
        print(
            f"  {side:<13}{result.seconds * 1000:.0f} ms, {tokens / result.seconds:,.0f} tokens/s, "
            f"MFU {flops / result.seconds / peak_rate:.1%}, peak {result.peak_bytes / 1e9:.1f} GB, "
            f"loss {result.loss:.4f}, gradient norm {result.norm:.4f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after two of warm-up")
    parser.add_argument("--peak-tflops", type=float, default=989, help="the card's dense bf16 rate (default: H100 SXM)")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script itself, also on a CPU")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.small):
        parser.error("there is no GPU here; --small tries the script on a CPU")
    works = SMALL_WORK if arguments.small else WORK
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            save_random_model(Path(folder), MODELS[model] | (SMALL_SIZES if arguments.small else {}))
            torch.cuda.empty_cache()
            spec = Model.find(folder).spec
            ours, theirs = (
                in_new_process(measure, Path(folder), side, list(works.values()), spec.vocab, arguments.steps)
                for side in ("megaflow", "transformers")
            )
        for (name, work), our_result, their_result in zip_longest(works.items(), ours, theirs):
            report(f"{model}, {name}", spec, work, our_result, their_result, arguments.peak_tflops * 1e12)


if __name__ == "__main__":
    main()
