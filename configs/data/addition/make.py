"""Write the quickstart's two files: all 144 sums of two numbers from 1 to 12, with 32 held out."""

import itertools
import json
import random
from pathlib import Path

pairs = list(itertools.product(range(1, 13), repeat=2))
random.Random(0).shuffle(pairs)
for name, part in {"test": pairs[:32], "train": pairs[32:]}.items():
    rows = [
        {
            "data_source": "addition",
            "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
            "reward_model": {"style": "rule", "ground_truth": str(a + b)},
        }
        for a, b in part
    ]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
