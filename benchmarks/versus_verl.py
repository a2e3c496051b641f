"""A GRPO step of megaflow and of verl 0.9.1 on one GPU, on the same work: `launch/gpu.sh 'verl-*'`.

By itself: `PYTHONPATH=. .venv/bin/python benchmarks/versus_verl.py [WORKLOAD ...]`. The two run in turn, with the same
random model, prompts, limits and reward, and one update a step. Each samples its own responses, so no ratio is given
unless their numbers of tokens agree as closely as chance allows. verl's settings are for an H100 of 80 GB.
"""

import argparse
import importlib.metadata
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import rivals

from gpu_box import ROOT, inputs
from gpu_box.loops import PHASES, REWARDS, WARM_UP_STEPS
from gpu_box.schedule import FINDING
from megaflow.algorithms.gap import LOGPROB_GAP
from megaflow.tracking.folder import logged_rows
from megaflow.tracking.gpus import survey_gpus

HERE = Path(__file__).resolve().parent
PROMPT_TOKENS = 512
MOST_GAP = 0.15  # between the sampler's and the trainer's log-probs, which is where megaflow stops a run
_DEVIATIONS = 4  # by which the sides' mean lengths may differ
_TURNS_WITHOUT_AGENT = 2  # the prompt counts as one
_SHOWN_LINES = 30  # of a failed side's output


@dataclass(frozen=True)
class Workload:
    shape: str
    prompts: int
    response_tokens: int  # at most
    verl_micro_batch: int  # the most tokens that fit without recomputation or offloading
    verl_cache_share: float  # of the memory that is free when its SGLang starts, before Adam's state exists
    samples: int = 8
    stop_ids: int | None = None  # the fewer, the longer the responses
    agent: dict[str, int] | None = None  # the sizes that `verl_agent.py` reads

    @property
    def rows(self) -> int:
        return self.prompts * self.samples

    def shrunk(self) -> "Workload":
        """Return the least work that still takes the same way."""
        least = replace(self, prompts=2, samples=2, response_tokens=3, stop_ids=1)
        if self.agent:
            return replace(least, response_tokens=8, agent={"turns": 2, "turn_tokens": 2, "observation_tokens": 3})
        return least


_SHORT = Workload("Qwen3-1.7B", prompts=64, response_tokens=1024, verl_micro_batch=12288, verl_cache_share=0.6)
WORKLOADS = {
    "short": _SHORT,
    "long": replace(_SHORT, prompts=8, response_tokens=8192, stop_ids=38),
    "135m": Workload("SmolLM2-135M", prompts=256, response_tokens=1024, verl_micro_batch=32768, verl_cache_share=0.7),
    "agent": replace(
        _SHORT, prompts=32, response_tokens=2048, agent={"turns": 8, "turn_tokens": 128, "observation_tokens": 128}
    ),
}


@dataclass(frozen=True)
class Side:
    """The means over one system's timed steps."""

    seconds: dict[str, float]  # of the step, and by phase
    tokens: float  # of all rows' prompts and responses
    prompt_tokens: float  # of a row
    response_tokens: float  # of a row, with its observations
    turns: float
    gradient_norm: float
    log_prob_gap: float


def common_keys(work: Workload, steps: int, folder: Path) -> list[str]:
    """Return the keys that describe the work. megaflow reads verl's spelling, so both get these very words."""
    keys = [
        f"actor_rollout_ref.model.path='{folder / 'model'}'",
        f"data.train_files='{folder / 'problems.jsonl'}'",
        "data.shuffle=false",
        f"data.train_batch_size={work.prompts}",
        f"data.max_prompt_length={PROMPT_TOKENS}",
        f"data.max_response_length={work.response_tokens}",
        f"reward.custom_reward_function.path='{REWARDS}'",
        "reward.custom_reward_function.name=checksum",
        "algorithm.adv_estimator=grpo",
        "algorithm.use_kl_in_reward=false",
        "actor_rollout_ref.actor.use_kl_loss=false",
        "actor_rollout_ref.actor.optim.lr=1e-6",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={work.prompts}",
        f"actor_rollout_ref.rollout.n={work.samples}",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
        "trainer.device=cuda",
        "trainer.n_gpus_per_node=1",
        "trainer.save_freq=-1",
        f"trainer.total_training_steps={steps}",
    ]
    if work.agent:
        keys.append(f"actor_rollout_ref.rollout.agent.agent_loop_config_path='{folder / 'loops.yaml'}'")
        keys.append("actor_rollout_ref.rollout.agent.default_agent_loop=observing")
    return keys


def megaflow_keys(is_small: bool, folder: Path) -> list[str]:
    """Memory and micro-batches are left to megaflow's defaults."""
    keys = [f"trainer.default_local_dir='{folder / 'megaflow'}'", "reward.truncated_score=null"]
    if is_small:
        keys.append("rollout.engine_kwargs.sglang={max_total_tokens:2048,cuda_graph_max_bs_prefill:16}")
    return keys


def verl_keys(work: Workload, is_small: bool, folder: Path) -> list[str]:
    """FSDP, since verl's Megatron needs Transformer Engine, with the kernels that were fastest on an H100."""
    at_once = min(work.rows, 1024)
    model = {"use_remove_padding": True, "enable_gradient_checkpointing": False, "use_liger": True}
    model |= {"use_fused_kernels": True, "fused_kernel_options.impl_backend": "liger"}
    actor = {"strategy": "fsdp", "fsdp_config.param_offload": False, "fsdp_config.optimizer_offload": False}
    actor |= {"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": work.verl_micro_batch}
    rollout = {"name": "sglang", "gpu_memory_utilization": work.verl_cache_share, "max_num_seqs": at_once}
    rollout |= {"log_prob_max_token_len_per_gpu": 65536}
    sglang = {"attention_backend": "fa3", "cuda_graph_max_bs_decode": at_once}
    sglang |= {"context_length": PROMPT_TOKENS + work.response_tokens + 8}
    reward_workers, storage_units = 4, 2
    if is_small:
        rollout["agent.num_workers"] = reward_workers = storage_units = 1
        sglang |= {"max_total_tokens": 2048, "cuda_graph_max_bs_prefill": 16}
    keys = [
        "+actor_rollout_ref.actor.optim.override_optimizer_config={fused:true}",
        "+actor_rollout_ref.model.override_config.attn_implementation=packed_rows",  # of verl_changes.py
        *(f"+actor_rollout_ref.rollout.engine_kwargs.sglang.{name}={value}" for name, value in sglang.items()),
        f"data.val_files='{folder / 'problems.jsonl'}'",  # it needs some, but never validates
        "data.val_max_samples=8",
        "data.dataloader_num_workers=0",
        f"reward.num_workers={reward_workers}",
        f"transfer_queue.backend.SimpleStorage.num_data_storage_units={storage_units}",
        "trainer.logger=[console,file]",
        "trainer.val_before_train=false",
        "trainer.test_freq=-1",
        "trainer.resume_mode=disable",
    ]
    for section, values in ("model", model), ("actor", actor), ("rollout", rollout):
        keys += [f"actor_rollout_ref.{section}.{name}={value}" for name, value in values.items()]
    return keys


def write_inputs(work: Workload, steps: int, is_small: bool, folder: Path) -> None:
    inputs.random_model(work.shape, is_small, folder / "model", work.stop_ids)
    inputs.word_problems(folder / "problems.jsonl", steps * work.prompts, work.agent)
    (folder / "loops.yaml").write_text(json.dumps([{"name": "observing", "_target_": "verl_agent.Observing"}]))


def run(command: list[str], log: Path, minutes: float, paths: list[Path]) -> None:
    """Run a side alone on the first card, in the folder of its log. Its Ray node ends with it."""
    search = [*map(str, paths), *filter(None, [os.environ.get("PYTHONPATH")])]
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(search), "CUDA_VISIBLE_DEVICES": card}
    print(f"running {log.stem}, with its output in {log}", flush=True)
    with log.open("w") as output:
        print(shlex.join(command), file=output, flush=True)
        try:
            subprocess.run(
                command, cwd=log.parent, env=variables, stdout=output, stderr=output, timeout=60 * minutes, check=True
            )
        except subprocess.TimeoutExpired:
            sys.exit(f"{log.stem} took over {minutes:g} minutes")
        except subprocess.CalledProcessError:
            print(*log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:], sep="\n")
            sys.exit(f"{log.stem} has failed")


def summary(steps: list[dict[str, Any]]) -> Side:
    """Read a side's logged steps. Both systems give these metrics the same names, and write None for NaN."""

    def mean(name: str) -> float:
        return fmean(math.nan if step[name] is None else step[name] for step in steps)

    phases = {words: fmean(step.get(f"timing_s/{name}", 0) for step in steps) for name, words in PHASES.items()}
    whole = mean("timing_s/step")
    return Side(
        seconds={"step": whole, **phases, "other": whole - sum(phases.values())},
        tokens=mean("perf/total_num_tokens"),
        prompt_tokens=mean("prompt_length/mean"),
        response_tokens=mean("response_length/mean"),
        turns=mean("num_turns/mean") if "num_turns/mean" in steps[0] else _TURNS_WITHOUT_AGENT,
        gradient_norm=mean("actor/grad_norm"),
        log_prob_gap=mean(LOGPROB_GAP),
    )


def verl_steps(folder: Path) -> list[dict[str, Any]]:
    """verl logs no mean gap. For small gaps, its k3 estimate of the KL is half of their mean square."""
    steps = [json.loads(line)["data"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for step in steps:
        divergence = step["rollout_corr/k3_kl"]
        step[LOGPROB_GAP] = None if divergence is None else math.sqrt(2 * abs(divergence))
    return steps


def differences(work: Workload, timed_steps: int, sides: dict[str, Side]) -> list[str]:
    """Return the reasons why the sides' times cannot be compared."""
    reasons = []
    for name, side in sides.items():
        rows = side.tokens / (side.prompt_tokens + side.response_tokens)
        if not abs(rows - work.rows) < 0.5:
            reasons.append(f"{name} trained on {rows:.1f} rows a step, and not on {work.rows}")
        if not 0 < side.gradient_norm < math.inf:
            reasons.append(f"{name}'s gradient has the norm {side.gradient_norm}")
        if not side.log_prob_gap <= MOST_GAP:
            reasons.append(f"{name}'s sampler and trainer differ by {side.log_prob_gap:.3g} in their log-probs")
    ours, theirs = sides["megaflow"], sides["verl"]
    if not math.isclose(ours.prompt_tokens, theirs.prompt_tokens, rel_tol=1e-5):
        reasons.append(f"the prompts have {ours.prompt_tokens:g} and {theirs.prompt_tokens:g} tokens")
    if ours.turns != theirs.turns:
        reasons.append(f"the episodes have {ours.turns:g} and {theirs.turns:g} turns")
    # Lengths are geometric up to their limit, so their standard deviation is at most their mean.
    deviation = math.hypot(ours.response_tokens, theirs.response_tokens) / math.sqrt(work.rows * timed_steps)
    if not abs(ours.response_tokens - theirs.response_tokens) <= _DEVIATIONS * deviation:
        reasons.append(f"the responses have {ours.response_tokens:.1f} and {theirs.response_tokens:.1f} tokens")
    return reasons


def described(side: Side) -> str:
    phases = [f"{words} {seconds:.2f}" for words, seconds in side.seconds.items() if words != "step" and seconds]
    return (
        f"{side.seconds['step']:.1f} s a step ({', '.join(phases)}); {side.tokens:,.0f} tokens; "
        f"gradient norm {side.gradient_norm:.3g}; log-prob gap {side.log_prob_gap:.2g}"
    )


def verdict(ours: Side, theirs: Side) -> str:
    ratio = theirs.seconds["step"] / ours.seconds["step"]
    without_pass = ratio - theirs.seconds[PHASES["old_log_prob"]] / ours.seconds["step"]
    return (
        f"megaflow is {ratio:.2f} times as fast as verl; {ratio * ours.tokens / theirs.tokens:.2f} times for each "
        f"token, and {without_pass:.2f} times without verl's pass for old log-probs"
    )


def compare(name: str, arguments: argparse.Namespace, verl: Path, folder: Path) -> None:
    work = WORKLOADS[name]
    warm_up = WARM_UP_STEPS
    if arguments.small:
        work, warm_up = work.shrunk(), 1
    steps = warm_up + arguments.steps
    keys = common_keys(work, steps, folder)
    theirs = [str(HERE / "verl_side.py"), *keys, *verl_keys(work, arguments.small, folder), *arguments.verl]
    ours = ["-m", "megaflow", "train", *keys, *megaflow_keys(arguments.small, folder), *arguments.megaflow]
    (folder / "verl").mkdir(parents=True)
    try:
        write_inputs(work, steps, arguments.small, folder)
        run([sys.executable, *theirs], folder / "verl/verl.log", arguments.minutes, [verl, HERE, ROOT])
        run([sys.executable, *ours], folder / "megaflow.log", arguments.minutes, [ROOT, HERE])
    finally:
        for weights in "model", "megaflow/final":
            shutil.rmtree(folder / weights, ignore_errors=True)

    logged = {"megaflow": [row for row in logged_rows(folder / "megaflow") if row["step"]]}
    logged["verl"] = verl_steps(folder / "verl")
    sides = {}
    for system, rows in logged.items():
        if len(rows) != steps:
            sys.exit(f"{name}: {system} took {len(rows)} steps, and not {steps}")
        sides[system] = summary(rows[warm_up:])
        print(f"{FINDING}{name}, {system}: {described(sides[system])}")
    (folder / "sides.json").write_text(json.dumps({system: asdict(side) for system, side in sides.items()}, indent=2))
    if reasons := differences(work, arguments.steps, sides):
        sys.exit(f"{name}: the two did not do the same work: {'; '.join(reasons)}")
    print(f"{FINDING}{name}: {verdict(sides['megaflow'], sides['verl'])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after two of warm-up (default: 2)")
    parser.add_argument("--minutes", type=float, default=20, help="a side's limit for a workload (default: 20)")
    parser.add_argument("--folder", type=Path, help="keeps the logs and metrics (default: a new temporary folder)")
    parser.add_argument("--small", action="store_true", help="the least work that tries both sides, for the null GPU")
    for system in "megaflow", "verl":
        about = f"a further key for {system} alone; may be repeated"
        parser.add_argument(f"--{system}", action="append", default=[], metavar="KEY=VALUE", help=about)
    arguments = parser.parse_args()
    names = list(dict.fromkeys(arguments.workloads or WORKLOADS))
    for name in names:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name}; choose from {', '.join(WORKLOADS)}")
        if arguments.folder and (arguments.folder / name).exists():
            parser.error(f"{arguments.folder / name} exists; give another --folder")
    if arguments.steps < 1:
        parser.error("--steps should be at least 1")
    survey = survey_gpus()  # asking CUDA could leave this process a context on the card
    if not survey.cards:
        parser.error(f"there is no GPU here ({survey.absence}); try --small under launch/null-gpu.sh")
    try:
        verl = rivals.installed(rivals.VERL)
    except rivals.NotInstalled as error:
        parser.error(str(error))
    folder = (arguments.folder or Path(tempfile.mkdtemp(prefix="versus-verl-"))).absolute()
    setting = [survey.cards[0].name, *(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "sglang"))]
    if "NULL_GPU_MODE" in os.environ:
        setting[0] += " (the null GPU, whose times mean nothing)"
    print(", ".join(setting), flush=True)
    for name in names:
        compare(name, arguments, verl, folder / name)


if __name__ == "__main__":
    main()
