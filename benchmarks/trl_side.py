"""TRL's half of `versus_trl.py`, run in an environment of its own. Writes each step's time and response length."""

import json
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

work = json.loads(sys.argv[1])
rows = [json.loads(line) for line in Path(work["data"]).read_text().splitlines()]
steps: list[dict[str, float]] = []


def last_number(completions: list[Any], truth: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
    steps[-1]["length"] = sum(map(len, completion_ids)) / len(completion_ids)
    answers = [re.findall(r"\d+", completion[0]["content"])[-1:] for completion in completions]
    return [float(answer == [right]) for answer, right in zip(answers, truth, strict=True)]


class Clock(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        steps.append({"began": time.perf_counter()})

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        steps[-1]["seconds"] = time.perf_counter() - steps[-1]["began"]


with tempfile.TemporaryDirectory() as folder:
    GRPOTrainer(
        model=work["model"],
        reward_funcs=last_number,
        train_dataset=Dataset.from_list(
            [{"prompt": row["prompt"], "truth": row["reward_model"]["ground_truth"]} for row in rows]
        ),
        callbacks=[Clock()],
        args=GRPOConfig(
            output_dir=folder,
            max_steps=work["steps"],
            per_device_train_batch_size=work["prompts"] * work["samples"],
            num_generations=work["samples"],
            max_completion_length=work["max_tokens"],
            shuffle_dataset=False,
            learning_rate=0.0,
            beta=0.0,
            temperature=1.0,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            report_to="none",
            save_strategy="no",
        ),
    ).train()
Path(work["result"]).write_text(json.dumps(steps))
