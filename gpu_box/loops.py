"""The parts that run `megaflow train`. `python -m gpu_box.loops NAME [--small]` runs one, in the temporary folder."""

import argparse
import math
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from gpu_box import ROOT, inputs
from gpu_box.schedule import FINDING
from megaflow.errors import UserError
from megaflow.tracking.folder import logged_rows, resumed_steps
from tests.support.models import FAMILIES, OTHER_FAMILIES

ACCURACY = "val-core/addition/acc/mean@1"
_LEAST_GAIN = 0.4  # in accuracy; on an H100 the quickstart gained 0.66
WARM_UP_STEPS = 2  # the second still has the first offload of Adam's state
PHASES = {
    "gen": "sampling",
    "old_log_prob": "old log-probs",
    "update_actor": "update",
    "update_weights": "sync",
    "offload": "offloading",
}
REWARDS = ROOT / "gpu_box/rewards.py"
_ANY_REWARD = ["reward={scorer:null,truncated_score:null}", f"reward.custom_reward_function.path='{REWARDS}'"]
_ANY_REWARD += ["reward.custom_reward_function.name=checksum", "data.val_files=null"]
_SMALL = [
    "data={train_batch_size:1,max_response_length:3}",
    "actor={ppo_mini_batch_size:1,entropy_coeff:0.01}",
    "rollout.n=2",
    "rollout.engine_kwargs.sglang={max_total_tokens:2048,cuda_graph_max_bs_prefill:16}",
]


@dataclass(frozen=True)
class Loop:
    about: str
    recipe: str
    keys: list[str]
    make_model: Callable[[Path], Path]  # gets a folder that it may write to, and returns the model's
    steps: int
    resumes_after: int | None = None
    has_to_learn: bool = False
    has_neighbour: bool = False
    is_timed: bool = False

    def commands(self, model: Path, folder: Path) -> list[list[str]]:
        """Return the words after `megaflow train`, for each time that it is started."""
        words = [self.recipe, f"model.path='{model}'", f"trainer.default_local_dir='{folder / 'run'}'"]
        words += ["trainer={device:cuda,n_gpus_per_node:1}", f"trainer.total_training_steps={self.steps}", *self.keys]
        if self.is_timed:
            words.append(f"data.train_files='{inputs.word_problems(folder / 'problems.jsonl')}'")
        if self.resumes_after:
            return [[*words, f"trainer.stop_after_step={self.resumes_after}"], words]
        return [words]


def sharing_keys(role: str = "rollout") -> list[str]:
    """Return the keys with which SGLang takes a small cache, however much of the card other processes hold."""
    return [f"{role}.gpu_memory_utilization=0.9", f"{role}.engine_kwargs.sglang.max_total_tokens=16384"]


def all_loops(is_small: bool) -> dict[str, Loop]:
    quickstart = Loop(
        "The quickstart, which has to learn",
        "quickstart",
        sharing_keys(),
        lambda folder: inputs.quickstart_model(),
        steps=8,
        has_to_learn=True,
    )
    loops = {
        "quickstart": quickstart,
        "resume": replace(quickstart, about="The quickstart, stopped halfway and resumed", resumes_after=4),
        "judge": replace(
            quickstart,
            about="The quickstart, rewarded through a judge on the same card",
            recipe="quickstart_judge",
            keys=[*sharing_keys(), *sharing_keys("judge"), "judge.model_path=${model.path}"],
        ),
    }
    for family in FAMILIES | OTHER_FAMILIES:
        loops[f"family-{family}"] = _family(family)
    loops["soak"] = replace(
        quickstart,
        about="150 releases and syncs, beside a process that keeps the card busy",
        keys=[*sharing_keys(), *_ANY_REWARD, "actor.optim.lr=1e-6", "rollout.deterministic=false"],
        steps=150,
        has_to_learn=False,
        has_neighbour=True,
    )
    loops["step-1.7b"] = _step("Qwen3-1.7B", "grpo_0.5b", ["data.train_batch_size=64"], is_small)
    loops["step-8b-lora"] = _step("Qwen3-8B", "grpo_8b_lora", [], is_small)
    loops["step-135m"] = _step("SmolLM2-135M", "grpo_0.5b", ["actor.ppo_mini_batch_size=256"], is_small)
    if is_small:
        return {name: _shrunk(name, loop) for name, loop in loops.items()}
    return loops


def _family(family: str) -> Loop:
    # At this learning rate, weights that failed to arrive would show in the gap.
    keys = [*sharing_keys(), *_ANY_REWARD, "actor.optim.lr=3e-3", "rollout.deterministic=false"]
    keys.append(f"flow='{ROOT / 'tests/emulated/verified_flow.py'}:verified'")
    if family.startswith(("qwen3_5", "qwen3_next")):  # or the delta nets' states would take most of the card
        keys.append("rollout.engine_kwargs.sglang.max_mamba_cache_size=256")
    if family.startswith("gemma3"):  # at 1 this model is certain of each token, so that no fault would show in the gap
        keys.append("rollout.temperature=8")
    if family == "qwen3_moe":
        keys.append("actor.router_replay.mode=R3")
    about = "A small random model, after which SGLang has to hold what its own loader makes"
    return Loop(about, "quickstart", keys, partial(inputs.small_model, family), steps=3)


def _step(shape: str, recipe: str, keys: list[str], is_small: bool) -> Loop:
    about = f"The seconds of a step of `{recipe}`, with random weights in {shape}'s shape"
    keys = [*_ANY_REWARD, "trainer.save_freq=-1", *keys]
    return Loop(about, recipe, keys, partial(inputs.random_model, shape, is_small), steps=4, is_timed=True)


def _shrunk(name: str, loop: Loop) -> Loop:
    """Return the least work that still takes the same way. Only the quickstart keeps the real model."""
    loop = replace(loop, keys=[*loop.keys, *_SMALL], steps=1, has_to_learn=False)
    if name == "quickstart":
        return replace(loop, keys=[*loop.keys, "data.val_max_samples=1"])
    if name in ("resume", "judge", "soak"):
        loop = replace(loop, keys=[*loop.keys, *_ANY_REWARD], make_model=partial(inputs.small_model, "llama"), steps=2)
    if name == "resume":
        return replace(loop, resumes_after=1)
    if name == "judge":  # the recipe's reward would take this judge's every reply for an error
        keys = ["reward.custom_reward_function.name=checksum_after_asking", "reward.max_error_share=0"]
        keys.append("judge.engine_kwargs.sglang={max_total_tokens:2048,cuda_graph_max_bs_prefill:16}")
        return replace(loop, keys=[*loop.keys, *keys])
    return loop


@contextmanager
def _busy_neighbour(is_small: bool) -> Iterator[None]:
    command = [sys.executable, "-m", "gpu_box.neighbour", *(["--small"] if is_small else [])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as neighbour:
        assert neighbour.stdout
        neighbour.stdout.readline()
        yield
        if neighbour.poll() is not None:
            sys.exit("the neighbour ended before the run did")


def check(loop: Loop, run_folder: Path) -> None:
    """Print a finished run's findings, and exit if it falls short. The run itself has limited its gap."""
    rows = logged_rows(run_folder)
    steps = [row for row in rows if row["step"]]
    if [row["step"] for row in steps] != list(range(1, loop.steps + 1)):
        sys.exit(f"the run should have taken each of its {loop.steps} steps once")
    if loop.resumes_after and resumed_steps(run_folder) != [loop.resumes_after]:
        sys.exit(f"the run should have resumed after step {loop.resumes_after}")
    norms = [row.get("actor/grad_norm", 0) for row in steps]  # None stands for one that is not finite
    if None in norms or not any(norms):
        sys.exit(f"the gradients should be finite, and not all zero; their norms are {norms}")
    gap = max(row.get("training/rollout_logprob_gap") or 0 for row in steps)
    print(f"{FINDING}{len(steps)} step(s), with a log-prob gap of at most {gap:.3g}")
    if loop.is_timed:
        for row in steps[WARM_UP_STEPS:] or steps:
            print(FINDING + _timing(row))
    accuracies = [row[ACCURACY] for row in rows if ACCURACY in row]
    if accuracies:
        seconds = fmean(row["timing_s/step"] for row in steps)
        print(f"{FINDING}held-out accuracy {accuracies[0]:.3f} to {accuracies[-1]:.3f}, at {seconds:.1f} s a step")
    if loop.has_to_learn and accuracies[-1] < accuracies[0] + _LEAST_GAIN:
        sys.exit(f"the accuracy should have risen by {_LEAST_GAIN}")


def _timing(row: dict[str, Any]) -> str:
    phases = [f"{words} {row[f'timing_s/{name}']:.2f}" for name, words in PHASES.items() if f"timing_s/{name}" in row]
    return (
        f"step {row['step']}: {row['timing_s/step']:.1f} s ({', '.join(phases)}); "
        f"{row['perf/response_tokens']:,.0f} sampled tokens; MFU {row.get('perf/mfu/actor', math.nan):.1%}; "
        f"the trainer's peak {row['perf/max_memory_allocated_gb']:.1f} GiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=all_loops(False), metavar="NAME")
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    loop = all_loops(arguments.small)[arguments.name]
    folder = Path(tempfile.mkdtemp(prefix="loop-"))  # launch/gpu.sh keeps its logs, and removes it
    try:
        model = loop.make_model(folder / "model")
    except UserError as error:
        sys.exit(str(error))
    with _busy_neighbour(arguments.small) if loop.has_neighbour else nullcontext():
        for words in loop.commands(model, folder):
            print("megaflow train", shlex.join(words), flush=True)
            status = subprocess.run([sys.executable, "-m", "megaflow", "train", *words]).returncode
            if status:
                sys.exit(status)
    check(loop, folder / "run")


if __name__ == "__main__":
    main()
