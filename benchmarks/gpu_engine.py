"""The training engine on one GPU, beside transformers with SDPA: `PYTHONPATH=. python benchmarks/gpu_engine.py`.

It needs torch, transformers and megatron-core only. A step is forward, backward, clipping and AdamW, on a random model
of Qwen2.5-1.5B's shape in bf16. megaflow also keeps fp32 gradients and master weights, and transformers makes logits
for the responses only. Tokens are counted as if every row had its prompt; MFU counts only the FLOPs that a side needs.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from passes import Ours, Transformers, Work

from megaflow.data.balance import PackLimits
from megaflow.weights.flops import forward_flops
from megaflow.weights.hub import Model

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
SMALL = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256}
MAX_TOKENS = 16384
WORK = {"no shared prompts": Work(16, 256, 1, 768), "1,024-token prompts x 8 responses of 256": Work(5, 1024, 8, 256)}


class Result(NamedTuple):
    loss: float
    norm: float
    seconds: float
    peak_bytes: int


def measure(folder: Path, side: str, vocab: int, steps: int) -> list[Result]:
    on_gpu, results = torch.cuda.is_available(), []
    if side == "megaflow":
        trainer = Ours(folder, torch.bfloat16, PackLimits(MAX_TOKENS))
    else:  # twice the tokens would not leave room for its logits
        trainer = Transformers(folder, torch.bfloat16, MAX_TOKENS // 2, full_logits=False)
    for batch in (work.batch(vocab) for work in WORK.values()):
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        times = []
        for _ in range(steps + 2):
            began = time.perf_counter()
            loss, norm = trainer.backward(batch), trainer.update()
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        results.append(Result(loss, norm, sum(times[2:]) / steps, torch.cuda.max_memory_allocated() if on_gpu else 0))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after two of warm-up")
    parser.add_argument("--peak-tflops", type=float, default=989, help="the card's dense bf16 rate (default: H100 SXM)")
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the script itself, also on a CPU")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.small):
        parser.error("there is no GPU here; --small tries the script on a CPU")
    shape = SMALL if arguments.small else SHAPE
    config = transformers.Qwen2Config(**shape, num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        spec, sides = Model.find(folder).spec, {}
        for side in "megaflow", "transformers":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                sides[side] = process.submit(measure, Path(folder), side, spec.vocab, arguments.steps).result()
    for (name, work), ours, theirs in zip(WORK.items(), *sides.values(), strict=True):
        if abs(ours.loss / theirs.loss - 1) > 0.002 or abs(ours.norm / theirs.norm - 1) > 0.05:
            raise SystemExit(f"{name}: the two disagree on the loss or the gradient's norm: {ours}, {theirs}")
        print(f"{name}: megaflow is {theirs.seconds / ours.seconds:.2f} times as fast")
        tokens = work.prompts * work.samples * (work.prompt_tokens + work.response_tokens)
        for side, result in zip(sides, (ours, theirs), strict=True):
            sharing = work.samples if side == "megaflow" else 1
            group = forward_flops(
                spec, work.prompt_tokens, [work.response_tokens] * sharing, work.response_tokens * sharing
            )
            mfu = 3 * group * work.prompts * work.samples / sharing / result.seconds / arguments.peak_tflops / 1e12
            print(
                f"  {side:<13}{tokens / result.seconds:,.0f} tokens/s, MFU {mfu:.1%}, "
                f"peak {result.peak_bytes / 1e9:.1f} GB, loss {result.loss:.4f}, gradient norm {result.norm:.4f}"
            )


if __name__ == "__main__":
    main()
