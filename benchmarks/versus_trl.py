"""A step beside TRL's GRPOTrainer and beside this machine's floor, on a CPU.

Run `.venv/bin/python benchmarks/versus_trl.py`.

Both get the same model, prompts in the same order, samples, length limit, fp32 and cores, one after the other. The
learning rate is 0, so that both keep doing the same work. The first two steps of each are warm-up. The floor is a
step's necessary FLOPs over the best rate of a large matrix product here.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

import torch
from runs import STEADY, seconds, train

from megaflow.config.load import load_config
from megaflow.config.schema import Config
from megaflow.cpu.process import use_cores
from megaflow.internals.pytorch import onednn_linear
from megaflow.models.flops import forward_flops
from megaflow.models.hub import Model

ROOT = Path(__file__).resolve().parents[1]
WARM_UP = 2  # Adam's state is made at the end of the first step, so memory still grows in the second
PEER = ["trl==1.20.0", "torch==2.14.1", "transformers==5.19.0", "accelerate==1.16.0", "datasets==5.2.0"]


def peer_python() -> Path:
    venv = ROOT / ".venv-trl"
    if not (done := venv / ".installed").exists():
        uv = shutil.which("uv") or ROOT / ".venv-uv/bin/uv"
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, venv], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", venv, *PEER], check=True)
        done.touch()
    return venv / "bin/python"


def long_responses(gsm8k: Path, folder: str) -> list[str]:
    """Overrides for 2 GSM8K problems x 8 samples of up to 128 tokens."""
    with (data := Path(folder, "gsm8k.jsonl")).open("w") as file:
        for row in map(json.loads, gsm8k.read_text().splitlines()[:64]):
            prompt, truth = [{"role": "user", "content": row["question"]}], row["answer"].split("####")[-1].strip()
            print(json.dumps({"prompt": prompt, "reward_model": {"ground_truth": truth}}), file=file)
    return [f"data.train_files={data}", "data={train_batch_size:2,max_prompt_length:512,max_response_length:128}"]


def matmul_rates() -> dict[str, float]:
    """FLOP/s in fp32 on all cores, by library."""
    use_cores(torch.get_num_threads())  # or each result's pages would be faulted in anew
    inputs, weight = torch.randn(2048, 1536), torch.randn(3072, 1536)
    products = {"MKL": lambda: inputs @ weight.T, "oneDNN": lambda: onednn_linear(inputs, weight, None)}
    return {name: 2 * len(inputs) * weight.numel() / seconds(product) for name, product in products.items()}


def time_trl(python: Path, config: Config, steps: int, result: Path) -> list[dict[str, float]]:
    work = {
        "model": config.model.path,
        "data": config.data.train_files,
        "prompts": config.data.train_batch_size,
        "samples": config.rollout.n,
        "max_tokens": config.data.max_response_length,
        "steps": steps,
        "result": str(result),
    }
    subprocess.run([python, Path(__file__).with_name("trl_side.py"), json.dumps(work)], check=True)
    return json.loads(result.read_text())


def compare_with_floor(config: Config, steps: list[dict[str, float]], rates: dict[str, float]) -> None:
    def mean(name: str) -> float:
        return fmean(step[name] for step in steps)

    spec = Model.find(str(config.model.path)).spec
    responses = [mean("response_length/mean")] * config.rollout.n
    flops = config.data.train_batch_size * forward_flops(spec, mean("prompt_length/mean"), responses, sum(responses))
    forward = flops / max(rates.values())
    print("matrix products: " + ", ".join(f"{name} {rate / 1e9:.0f} GFLOP/s" for name, rate in rates.items()))
    for phase, passes in {"gen": 1, "update_actor": 3, "step": 4}.items():
        taken, floor = mean(f"timing_s/{phase}"), passes * forward
        print(f"{phase:<13}{taken:.2f} s, {taken / floor:.2f} times its floor of {floor:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after the warm-up")
    parser.add_argument("--gsm8k", type=Path, metavar="JSONL", help="GSM8K's train.jsonl, to time long responses")
    parser.add_argument("--install-only", action="store_true", help="build TRL's environment, to time offline later")
    arguments = parser.parse_args()
    python, count = peer_python(), arguments.steps + WARM_UP
    if arguments.install_only:
        return
    with tempfile.TemporaryDirectory() as folder:
        overrides = long_responses(arguments.gsm8k, folder) if arguments.gsm8k else []
        config = load_config("quickstart", overrides)
        ours = train(*STEADY, *overrides, f"trainer.total_training_steps={count}")[WARM_UP:]
        rates = matmul_rates()  # now, because the machine's speed drifts
        sides = {
            "megaflow": [{"seconds": row["timing_s/step"], "length": row["response_length/mean"]} for row in ours],
            "TRL": time_trl(python, config, count, Path(folder, "trl.json"))[WARM_UP:],
        }
    medians = {}
    for name, steps in sides.items():
        times = [step["seconds"] for step in steps]
        medians[name] = median(times)
        print(
            f"{name:<9} median {medians[name]:.1f} s a step ({min(times):.1f} to {max(times):.1f}), "
            f"{fmean(step['length'] for step in steps):.1f} tokens a response"
        )
    print(f"megaflow is {medians['TRL'] / medians['megaflow']:.2f} times as fast")
    compare_with_floor(config, ours, rates)


if __name__ == "__main__":
    main()
