"""`megaflow eval` against one Ray task a row, on one Ray and with one cheap scorer; then ten times the rows.

python benchmarks/eval_speed.py [--rows 100000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow
import pyarrow.parquet
import ray

from megaflow.cluster.session import ray_session
from megaflow.config.load import load_config
from megaflow.offline.evaluate import Evaluation
from megaflow.rewards.answers.scorers import last_number

# The peak of the command's own process. Its workers hold one chunk at a time.
COMMAND = (
    "import pathlib, sys, megaflow.cli; assert megaflow.cli.main() == 0; "
    "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
)


def write(path: Path, rows: int) -> Path:
    def row(number: int) -> dict[str, Any]:
        responses = [f"Adding them up gives {number + miss}." for miss in (0, number % 2, number % 3, 1)]
        return {"data_source": "sums", "reward_model": {"ground_truth": str(number)}, "responses": responses}

    with pyarrow.parquet.ParquetWriter(path, pyarrow.Table.from_pylist([row(0)]).schema) as writer:
        for first in range(0, rows, 100_000):
            writer.write_table(pyarrow.Table.from_pylist([row(n) for n in range(first, min(first + 100_000, rows))]))
    return path


@ray.remote
def score_row(responses: list[str], reward_model: dict[str, str]) -> float:
    return fmean(last_number(response, reward_model["ground_truth"])[0] for response in responses)


def one_task_a_row(path: Path) -> float:
    """Kinder than verl's own, which also sends its config and loads the reward's file in every task."""
    rows = pyarrow.parquet.read_table(path).to_pylist()
    return fmean(ray.get([score_row.remote(row["responses"], row["reward_model"]) for row in rows]))


def ours(path: Path) -> float:
    return Evaluation(load_config(None, [f"data.path={path}", "reward.scorer=last_number"])).run()["test_score/sums"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        files = {count: write(Path(folder, f"{count}.parquet"), count) for count in (rows, 10 * rows)}
        seconds, scores = [], []
        with ray_session():
            for way in ours, one_task_a_row:
                began = time.perf_counter()
                scores.append(way(files[rows]))
                seconds.append(time.perf_counter() - began)
        assert abs(scores[0] - scores[1]) < 1e-9, scores
        print(f"{rows} rows x 4 responses on {len(os.sched_getaffinity(0))} cores, with Ray already up:")
        print(f"  megaflow {seconds[0]:.1f} s, a task a row {seconds[1]:.1f} s: {seconds[1] / seconds[0]:.1f} times")
        print("The whole command:")
        for count, path in files.items():
            words, began = ["eval", f"data.path={path}", "reward.scorer=last_number", "--json"], time.perf_counter()
            printed = subprocess.check_output([sys.executable, "-c", COMMAND, *words], stderr=subprocess.DEVNULL)
            metrics, peak = printed.splitlines()
            assert json.loads(metrics)["rows"] == count
            print(f"  {count} rows: {time.perf_counter() - began:.1f} s, peak memory {int(peak) / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
