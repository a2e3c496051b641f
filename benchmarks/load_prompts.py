"""The time and memory that loading a large file of chat prompts takes.

python benchmarks/load_prompts.py [--rows 1000000] [--model NAME]
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

from megaflow.config.schema.data import DataConfig
from megaflow.data.prompts import load_prompts
from megaflow.imports import import_without_gc
from megaflow.models.chat.renderer import Renderer
from megaflow.models.hub import Model
from megaflow.models.tokenizer import load_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    import_without_gc("transformers.models.auto.tokenization_auto")  # as `megaflow train` does
    tokenizer = load_tokenizer(Model.find(arguments.model, needs_weights=False), "--model", False)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for number in range(arguments.rows):
            question = f"A shop sold {number} pens on Monday and half as many on Tuesday. How many did it sell in all?"
            row = {"prompt": [{"role": "user", "content": question}], "reward_model": {"ground_truth": 1.5 * number}}
            file.write(json.dumps(row | {"data_source": "pens", "extra_info": {"index": number}}) + "\n")
        file.flush()
        before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        prompts = load_prompts("--rows", file.name, Renderer(tokenizer, {}), DataConfig())
        seconds, growth = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        size = Path(file.name).stat().st_size
    print(f"{len(prompts)} rows in {seconds:.1f} s on {len(os.sched_getaffinity(0))} cores")
    print(f"the file has {size / 2**20:.0f} MiB, and peak memory grew by {growth / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
