"""How the stored run in `format_1` was made: `python -m tests.checkpoint.write_format_1 FOLDER`.

`run` is a PPO run stopped after its first step, and `expected` is the same run taken to its end without a break.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from megaflow.cli import main
from tests.support.models import save_tiny_model
from tests.support.runs import tiny_overrides

OVERRIDES = [
    "algorithm={adv_estimator:gae,use_kl_in_reward:true}",
    "algorithm.kl_ctrl={type:adaptive,kl_coef:0.1,horizon:100}",
    "trainer.total_training_steps=2",
]

if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    shape = dict(hidden_size=8, head_dim=4, intermediate_size=8, num_hidden_layers=1)
    save_tiny_model(target / "model", "qwen3", **shape)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # so that the saved config has relative paths
        shutil.copytree(target / "model", "model")
        assert main(["train", *tiny_overrides("model", Path()), *OVERRIDES, "trainer.save_freq=1"]) == 0
        shutil.copytree("run/final", target / "expected/final")
        shutil.copy("run/metrics.jsonl", target / "expected")
        shutil.copytree("run", target / "run", ignore=shutil.ignore_patterns("final", "logs", ".lock", "*_2"))
        (target / "run/latest_checkpointed_iteration.txt").write_text("1")
        (target / "run/metrics.jsonl").write_text(Path("run/metrics.jsonl").read_text().splitlines(keepends=True)[0])
