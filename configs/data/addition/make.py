"""Write the shipped data: all 144 sums of two numbers from 1 to 12, with 32 held out.

`train` and `test` have prompts and their truths. `styles_*` have the same sums answered tersely or wordily, in columns
for every flow that does not sample. The terse answer is the preferred one.
"""

import itertools
import json
import random
from pathlib import Path

pairs = list(itertools.product(range(1, 13), repeat=2))
random.Random(0).shuffle(pairs)
for name, part in {"test": pairs[:32], "train": pairs[32:]}.items():
    files: dict[str, list[dict[str, object]]] = {name: [], f"styles_{name}": []}
    for index, (a, b) in enumerate(part):
        prompt = [{"role": "user", "content": f"What is {a} + {b}?"}]
        truth = {"style": "rule", "ground_truth": str(a + b)}
        files[name].append({"data_source": "addition", "prompt": prompt, "reward_model": truth})
        terse, wordy, is_terse = f"{a} + {b} = {a + b}", f"Well, I think it is {a + b}.", index % 2 == 0
        answers = {"completion": terse if is_terse else wordy, "label": is_terse, "chosen": terse, "rejected": wordy}
        files[f"styles_{name}"].append({"prompt": prompt, **answers})
    for stem, rows in files.items():
        Path(__file__).with_name(f"{stem}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
