"""The training engine on one GPU, beside transformers with SDPA, without Liger and with it: `launch/gpu.sh 'engine-*'`.

A step is forward, backward, clipping and AdamW, on a random model in bf16. megaflow also keeps fp32 gradients and
master weights, and transformers makes logits for the responses only.
Tokens are counted as if every row had its prompt; MFU counts only the FLOPs that a side needs.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import rivals
import torch
import transformers
from passes import Liger, Ours, Transformers, Work

from megaflow.models.flops import forward_flops
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec
from megaflow.packing.balance import PackLimits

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
SMALL_SIZES |= {"moe_intermediate_size": 64}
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
OURS, PLAIN, LIGER = "megaflow", "transformers", "liger"
FAILED = "has failed"


class Result(NamedTuple):
    loss: float
    norm: float
    seconds: float
    peak_bytes: int


type Outcome = Result | str  # or why there is none


def save_random_model(folder: Path, shape: dict[str, Any]) -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.for_model(**shape)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def trainer_of(side: str, folder: Path) -> Ours | Transformers:
    if side == OURS:
        return Ours(folder, torch.bfloat16, PackLimits(MAX_TOKENS))
    if side == LIGER:
        sys.path.insert(0, str(rivals.installed(rivals.LIGER)))
        return Liger(folder, torch.bfloat16, MAX_TOKENS)
    # Twice the tokens would not leave room for its logits.
    return Transformers(folder, torch.bfloat16, MAX_TOKENS // 2, full_logits=False)


def measure(side: str, folder: Path, works: list[Work], vocab: int, steps: int, results: Connection) -> None:
    """Send a result for each piece of work, until one runs out of memory."""
    on_gpu = torch.cuda.is_available()
    trainer = trainer_of(side, folder)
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
                results.send("ran out of memory")
                return
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        peak_bytes = torch.cuda.max_memory_allocated() if on_gpu else 0
        results.send(Result(loss, norm, statistics.median(times[WARM_UP_STEPS:]), peak_bytes))


def results_of(side: str, folder: Path, works: list[Work], vocab: int, steps: int, seconds: float) -> list[Outcome]:
    """Measure a side in a process of its own, which is killed after so many seconds."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=measure, args=(side, folder, works, vocab, steps, sender))
    process.start()
    sender.close()
    deadline = time.monotonic() + seconds
    results: list[Outcome] = []
    try:
        while len(results) < len(works):
            if not receiver.poll(max(deadline - time.monotonic(), 0)):
                outcome = f"ran out of time after {seconds:g} s"
            else:
                outcome = receiver.recv()
            if isinstance(outcome, str):
                return results + [outcome] * (len(works) - len(results))
            results.append(outcome)
        process.join(10)  # so that it can clean up
    except EOFError:
        return results + [FAILED] * (len(works) - len(results))
    finally:
        process.kill()
        process.join()
    return results


def report(name: str, spec: ModelSpec, work: Work, outcomes: dict[str, Outcome], peak_rate: float) -> None:
    ours = outcomes[OURS]
    if isinstance(ours, str):
        raise SystemExit(f"{name}: {OURS} {ours}")
    sides = [(OURS, ours, work.samples)]
    for side, theirs in outcomes.items():
        if side == OURS:
            continue
        if isinstance(theirs, str):
            print(f"{name}: {side} {theirs}")
        elif abs(ours.loss - theirs.loss) <= 0.002 * theirs.loss and abs(ours.norm - theirs.norm) <= 0.05 * theirs.norm:
            print(f"{name}: {OURS} is {theirs.seconds / ours.seconds:.2f} times as fast as {side}")
            sides.append((side, theirs, 1))
        else:
            raise SystemExit(f"{name}: {side} disagrees on the loss or the gradient's norm: {ours}, {theirs}")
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


def liger_obstacle() -> str | None:
    if not torch.cuda.is_available():
        return "Liger needs a GPU"
    try:
        rivals.installed(rivals.LIGER)
    except rivals.NotInstalled as error:
        return str(error)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--beside", nargs="+", choices=[PLAIN, LIGER], help="default: both, if Liger can run")
    parser.add_argument("--side-seconds", type=float, default=400, help="a side's limit for a model (default: 400)")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after two of warm-up")
    parser.add_argument("--peak-tflops", type=float, default=989, help="the card's dense bf16 rate (default: H100 SXM)")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script itself, also on a CPU")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.small):
        parser.error("there is no GPU here; --small tries the script on a CPU")
    others = list(arguments.beside or [PLAIN, LIGER])
    if LIGER in others and (obstacle := liger_obstacle()):
        if arguments.beside:
            parser.error(obstacle)
        print(f"{LIGER} is left out: {obstacle}")
        others.remove(LIGER)
    works = SMALL_WORK if arguments.small else WORK
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            save_random_model(Path(folder), MODELS[model] | (SMALL_SIZES if arguments.small else {}))
            torch.cuda.empty_cache()
            spec = Model.find(folder).spec
            job = Path(folder), list(works.values()), spec.vocab, arguments.steps, arguments.side_seconds
            results = {side: results_of(side, *job) for side in (OURS, *others)}
        for place, (name, work) in enumerate(works.items()):
            outcomes = {side: each[place] for side, each in results.items()}
            report(f"{model}, {name}", spec, work, outcomes, arguments.peak_tflops * 1e12)
        if any(FAILED in each for each in results.values()):  # only now, so that the other sides' figures are shown
            raise SystemExit(f"{model}: a side {FAILED}; its traceback is above")


if __name__ == "__main__":
    main()
