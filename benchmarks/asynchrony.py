"""What sampling ahead gains: `.venv/bin/python benchmarks/asynchrony.py [tools] [lengths] [full]`.

Each comparison trains on the same prompts at `algorithm.max_staleness` 0 and 4, and counts the time of all steps. The
model is a small random Llama with SmolLM2's tokenizer. As on a GPU, its time a token grows slowly with the batch.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import transformers
from runs import train

WORKLOADS = Path(__file__).with_name("episode_workloads.py")
SEPARATE = "placement.pools={actor:1,rollout:1}"
BOUND = 4
BATCH_SIZE = 4
STEPS = 20
WAIT_S = 10
MEDIAN_TOKENS = 24
MOST_TOKENS = 512


def prepare(folder: Path) -> list[str]:
    """Write the model and the prompts, and return the keys that every run has."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 12, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    draws = random.Random(0)
    rows = [
        {
            "prompt": [{"role": "user", "content": f"Question {number}"}],
            "extra_info": {
                "wait_s": 0 if number % 4 else WAIT_S,
                "tokens": min(round(MEDIAN_TOKENS * draws.lognormvariate(0, 1.25)) + 1, MOST_TOKENS),
            },
        }
        for number in range(STEPS * BATCH_SIZE)
    ]
    (folder / "prompts.json").write_text(json.dumps(rows))
    return [
        f"model.path={folder / 'model'}",
        f"data.train_files={folder / 'prompts.json'}",
        f"data={{val_files:null,train_batch_size:{BATCH_SIZE},max_response_length:{MOST_TOKENS}}}",
        "rollout={n:2,deterministic:false}",
        "reward={scorer:null,truncated_score:null}",
        f"trainer.total_training_steps={STEPS}",
    ]


def compare(name: str, *keys: str) -> str:
    on_policy = train(*keys)
    ahead = train(*keys, f"algorithm.max_staleness={BOUND}")
    slow, quick = (
        sum(step["perf/response_tokens"] for step in steps) / sum(step["timing_s/step"] for step in steps)
        for steps in (on_policy, ahead)
    )
    # In the last steps nothing is left to begin.
    steady = ahead[: -BOUND - 1]
    times = [step["timing_s/step"] for step in steady]
    pools = [metric for metric in ahead[0] if metric.startswith("perf/idle_share/")]
    idle = ", ".join(f"{pool.rpartition('/')[2]} {fmean([step[pool] for step in steady], times):.0%}" for pool in pools)
    return (
        f"{name}: {slow:.1f} tokens/s on policy and {quick:.1f} ahead, {quick / slow:.2f} times as many; idle: {idle}"
    )


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        common = prepare(folder)
        waiting = [*common, f"rollout.agent.function={WORKLOADS}:some_wait"]
        long_tailed = [*common, f"rollout.agent.function={WORKLOADS}:long_tailed"]
        lines = []
        if "tools" in parts:
            lines.append(compare(f"a quarter wait {WAIT_S} s, separate pools", *waiting, SEPARATE))
            lines.append(compare(f"a quarter wait {WAIT_S} s, a shared pool", *waiting))
        if "lengths" in parts:
            lines.append(compare("long-tailed lengths, separate pools", *long_tailed, SEPARATE))
            lines.append(compare("long-tailed lengths, a shared pool", *long_tailed))
        if "full" in parts:
            full = SEPARATE, f"rollout.max_num_seqs={2 * BATCH_SIZE}"
            lines.append(compare("long-tailed lengths, separate pools, room for one batch", *long_tailed, *full))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or ["tools", "lengths", "full"])
