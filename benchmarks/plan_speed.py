"""How soon the commands for a login node answer: `.venv/bin/python benchmarks/plan_speed.py`."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from runs import seconds

SHAPE = Path(__file__).resolve().parents[1] / "tests/planning/shapes/Llama-3.3-70B-Instruct"
PLAN = ["plan", "ppo_70b", f"model.path={SHAPE}", "data.train_files=null", "trainer.nnodes=128"]
COMMANDS = {
    "--help": ["--help"],
    "plan for 70B on 1,024 GPUs": PLAN,
    "the same with a search for layouts": [*PLAN, "trainer.gpu_memory_gb=40"],
}

if __name__ == "__main__":
    for name, words in COMMANDS.items():
        run = partial(subprocess.run, [sys.executable, "-m", "megaflow", *words], check=True, capture_output=True)
        print(f"{name}: {seconds(run, repeats=1):.2f} s")
