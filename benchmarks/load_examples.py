"""The time that loading conversations and pairs takes, by the number of rows and by a conversation's length.

python benchmarks/load_examples.py [--model NAME]
"""

import argparse
import json
import os
import tempfile
import time
from typing import Any

from megaflow.config.schema.data import DataConfig
from megaflow.data.examples import load_examples
from megaflow.models.chat.renderer import Renderer
from megaflow.models.hub import Model
from megaflow.models.tokenizer import load_tokenizer


def exchange(number: int) -> list[dict[str, str]]:
    question = f"A shop sold {number} pens on Monday and half as many on Tuesday. How many did it sell in all?"
    return [{"role": "user", "content": question}, {"role": "assistant", "content": f"It sold {1.5 * number} pens."}]


def conversation(exchanges: int) -> dict[str, Any]:
    return {"messages": [message for number in range(exchanges) for message in exchange(number)]}


def seconds(kind: str, row: dict[str, Any], rows: int, tokenizer: Any) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.write(f"{json.dumps(row)}\n" * rows)
        file.flush()
        began = time.perf_counter()
        load_examples("rows", file.name, kind, Renderer(tokenizer, {}), DataConfig(max_length=10**6))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = load_tokenizer(Model.find(parser.parse_args().model, needs_weights=False), "--model", False)
    pair = {"prompt": exchange(8)[:1], "chosen": "It sold 12 pens.", "rejected": "It sold 16 pens."}
    print(f"on {len(os.sched_getaffinity(0))} cores")
    for rows in 4_000, 40_000:
        print(
            f"{rows} conversations of 2 exchanges: {seconds('conversations', conversation(2), rows, tokenizer):.1f} s"
        )
        print(f"{rows} pairs: {seconds('pairs', pair, rows, tokenizer):.1f} s")
    for exchanges in 100, 1000:
        taken = seconds("conversations", conversation(exchanges), 10, tokenizer)
        print(f"10 conversations of {exchanges} exchanges: {taken:.2f} s")


if __name__ == "__main__":
    main()
