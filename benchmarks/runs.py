"""What the benchmarks share: runs of the quickstart on a CPU, at a rate of 0, so that every step does the same work."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

os.environ["CUDA_VISIBLE_DEVICES"] = ""

STEADY = ["actor.optim.lr=0", "data.shuffle=false", "data.val_files=null", "actor.skip_zero_advantages=false"]
TRAIN = [sys.executable, "-m", "megaflow", "train", "quickstart"]


def train(*overrides: str) -> list[dict[str, float]]:
    """The command's metrics, by step."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*TRAIN, *overrides, f"trainer.default_local_dir={folder}"], check=True)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@contextmanager
def started(*overrides: str) -> Iterator[Any]:
    """A run in this process, with its roles up."""
    from megaflow.config.load import load_config
    from megaflow.preflight.setup import prepare
    from megaflow.run.launch import open_run

    with tempfile.TemporaryDirectory() as folder:
        config = load_config("quickstart", [*STEADY, *overrides, f"trainer.default_local_dir={folder}"])
        with open_run(prepare(config)) as run:
            yield run


def seconds(work: Callable[[], object], repeats: int = 9) -> float:
    """The median, after one call of warm-up."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return median(times[1:])
