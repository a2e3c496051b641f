"""The weight sync on a CPU: `.venv/bin/python benchmarks/weight_sync.py`.

First SmolLM2-135M on one shared pool, beside one plain copy of its bytes. Then a model of that size whose heads TP 2
divides, to a pool of its own, where the direct reshard stands beside sending every rank whole tensors.
"""

import tempfile
import time
from collections import Counter
from typing import Any
from unittest.mock import patch

import torch
import transformers
from runs import seconds, started

from megaflow.cluster import group


def time_sync(*overrides: str) -> tuple[float, int]:
    """The time, and the bytes that the engines take in."""
    with started(*overrides) as run:
        taken = seconds(lambda: run.rollout.load_weights(run.actor).result())
        calls, watch = Counter[str](), group.watch

        def clocked(members: Any, call: str, timeout_s: float) -> Any:
            began, results = time.perf_counter(), watch(members, call, timeout_s)
            calls[call] += time.perf_counter() - began
            return results

        with patch.object(group, "watch", clocked):
            metrics = run.rollout.load_weights(run.actor).result()
        print("one sync's calls: " + ", ".join(f"{call} {spent * 1000:.0f} ms" for call, spent in calls.items()))
        return taken, int(metrics["perf/sync_bytes_received"])


def main() -> None:
    taken, size = time_sync()
    source, target = torch.ones(size // 4), torch.ones(size // 4)
    copy = seconds(lambda: target.copy_(source))
    results = [
        f"shared pool: {size / 1e6:.0f} MB in {taken:.3f} s; a copy takes {copy:.3f} s: {taken / copy:.1f} times"
    ]

    with tempfile.TemporaryDirectory() as folder:
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        config = transformers.AutoConfig.from_pretrained(name, num_attention_heads=8, num_key_value_heads=4)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        layout = [f"model.path={folder}", "placement.pools={actor:1,rollout:2}", "rollout.tensor_model_parallel_size=2"]
        direct, full = (time_sync(*layout, f"rollout.checkpoint_engine.backend={kind}") for kind in ("direct", "full"))
    results += [
        f"separate pools, TP 2: direct {direct[1] / 1e6:.0f} MB in {direct[0]:.2f} s, "
        f"whole tensors {full[1] / 1e6:.0f} MB in {full[0]:.2f} s: "
        f"{direct[1] / full[1]:.2f} of the bytes, {full[0] / direct[0]:.1f} times as fast"
    ]
    print(*results, sep="\n")


if __name__ == "__main__":
    main()
