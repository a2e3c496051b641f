"""The quickstart's step beside TRL's GRPOTrainer, on a CPU: `.venv/bin/python benchmarks/versus_trl.py`.

Both get the same model, prompts in the same order, samples, length limit, fp32 and cores, one after the other. The
learning rate is 0, so that both keep doing the same work. The first step of each is warm-up.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from megaflow.config.load import load_config

ROOT = Path(__file__).resolve().parents[1]
PEER = ["trl==1.20.0", "torch==2.14.1", "transformers==5.19.0", "accelerate==1.16.0", "datasets==5.2.0"]
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def peer_python() -> Path:
    venv = ROOT / ".venv-trl"
    if not (done := venv / ".installed").exists():
        uv = shutil.which("uv") or ROOT / ".venv-uv/bin/uv"
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, venv], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", venv, *PEER], check=True)
        done.touch()
    return venv / "bin/python"


def time_megaflow(steps: int, folder: Path) -> list[dict[str, float]]:
    overrides = ["actor.optim.lr=0", "data.shuffle=false", "data.val_files=null"]
    overrides += [f"trainer.total_training_steps={steps}", f"trainer.default_local_dir={folder}"]
    subprocess.run([sys.executable, "-m", "megaflow", "train", "quickstart", *overrides], check=True, env=ON_CPU)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{"seconds": row["timing_s/step"], "length": row["response_length/mean"]} for row in rows]


def time_trl(python: Path, steps: int, result: Path) -> list[dict[str, float]]:
    config = load_config("quickstart")
    work = {
        "model": config.model.path,
        "data": config.data.train_files,
        "prompts": config.data.train_batch_size,
        "samples": config.rollout.n,
        "max_tokens": config.data.max_response_length,
        "steps": steps,
        "result": str(result),
    }
    subprocess.run([python, Path(__file__).with_name("trl_side.py"), json.dumps(work)], check=True, env=ON_CPU)
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="timed steps, after the warm-up")
    parser.add_argument("--install-only", action="store_true", help="build TRL's environment, to time offline later")
    arguments = parser.parse_args()
    python = peer_python()
    if arguments.install_only:
        return
    with tempfile.TemporaryDirectory() as folder:
        sides = {
            "megaflow": time_megaflow(arguments.steps + 1, Path(folder, "run"))[1:],
            "TRL": time_trl(python, arguments.steps + 1, Path(folder, "trl.json"))[1:],
        }
    medians = {}
    for name, steps in sides.items():
        seconds = [step["seconds"] for step in steps]
        medians[name] = median(seconds)
        print(
            f"{name:<9} median {medians[name]:.1f} s a step ({min(seconds):.1f} to {max(seconds):.1f}), "
            f"{fmean(step['length'] for step in steps):.1f} tokens a response"
        )
    print(f"megaflow is {medians['TRL'] / medians['megaflow']:.2f} times as fast")


if __name__ == "__main__":
    main()
