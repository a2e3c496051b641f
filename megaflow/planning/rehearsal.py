"""`megaflow doctor --run`: train a tiny model on this node's devices, and say what held."""

import io
import json
import math
import shutil
import string
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from megaflow.algorithms.gap import LOGPROB_GAP
from megaflow.cluster.pools import Residence
from megaflow.config.keys import with_values
from megaflow.config.load import Overrides, load_config
from megaflow.environment import changed_environment
from megaflow.errors import RunError
from megaflow.inference.worker import RolloutWorker
from megaflow.models.files import SINGLE_FILE, weight_files
from megaflow.planning.doctor import Finding, compilers
from megaflow.preflight.setup import prepare
from megaflow.run.launch import open_run
from megaflow.run.loop import Run
from megaflow.tracking.console import duration, notice
from megaflow.tracking.gpus import survey_gpus

_STEPS = 2  # before the save, and again after it
_RECIPE: dict[str, Any] = {
    "algorithm.adv_estimator": "grpo",
    "data": {"train_batch_size": 4, "max_response_length": 8},
    "actor": {"ppo_max_token_len_per_gpu": 256, "optim": {"lr": 1e-4}},
    "actor.megatron": {"param_offload": True, "grad_offload": True, "optimizer_offload": True},  # as for a large model
    "actor.entropy_coeff": 0.01,  # a gradient, even if all responses score the same
    "rollout": {"n": 4, "top_p": 0.98, "gpu_memory_utilization": 0.7},  # top_p needs a kernel that FlashInfer compiles
    "rollout.checkpoint_engine.update_weights_bucket_megabytes": 4,  # several rounds
    "rollout.engine_kwargs.sglang": {"max_total_tokens": 1024, "cuda_graph_max_bs_prefill": 16},
    "reward.num_workers": 1,
    "trainer": {"total_training_steps": 2 * _STEPS, "call_timeout_s": 1800},
}
_INDENT = "    "

# A head and a row are as wide as in real models, so that the same kernels are chosen.
_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 128,
}
_END = "<end>"
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_REWARD = """\
def compute_score(data_source, solution_str, ground_truth):
    return sum(character.isupper() for character in solution_str)
"""
_PROMPTS = 16


@dataclass
class TinyRun:
    """What was observed of one short run. An empty failure means that the check passed."""

    folder: Path
    failure: str = ""
    sync_failure: str = ""
    path_failure: str = ""
    gap_limit: float = 0
    seconds: float = 0
    steps: list[dict[str, Any]] = field(default_factory=list)  # each one's metrics

    @property
    def first_weights(self) -> Path:
        return self.folder / "first_weights"

    @property
    def last_weights(self) -> Path:
        return self.folder / "last_weights"


def rehearse(folder: Path) -> Iterator[Finding]:
    """Yield each finding as soon as it is known. The runs' files are made in `folder`, and stay after a problem."""
    gpus = len(survey_gpus().cards)
    if not gpus:  # with GPUs, `examine` has done this
        yield from compilers("note")
    try:
        work = Path(tempfile.mkdtemp(prefix="megaflow-doctor-", dir=folder))
    except OSError as error:
        yield Finding("problem", "run", f"cannot write to {folder}: {error.strerror}", "name another FOLDER")
        return
    notice("training a tiny model, which takes a few minutes")
    has_problem = False
    try:
        for finding in _runs(work, gpus):
            has_problem |= finding.state == "problem"
            yield finding
    finally:
        if not has_problem:
            shutil.rmtree(work, ignore_errors=True)
    if has_problem:
        yield Finding("note", "logs", f"kept in {work}")


def _runs(work: Path, gpus: int) -> Iterator[Finding]:
    """Yield the findings of the tiny runs. The run on separate pools also resumes the first, which spares a start."""
    devices = min(gpus, 2) or 2  # on a CPU, a device is a process
    where = f"{devices} of {gpus} GPU(s)" if gpus else f"{devices} CPU ranks"
    common = _RECIPE | write_task(work)
    common |= {"trainer.device": "cuda" if gpus else "cpu", "trainer.n_gpus_per_node": devices}
    shared = common | {f"{role}.tensor_model_parallel_size": devices for role in ("actor.megatron", "rollout")}

    first = run_tiny(work / "shared", shared | {"trainer.stop_after_step": _STEPS})
    yield from _judge("shared", first, f"at TP {devices} on {where}")

    checkpoint = first.folder / f"global_step_{_STEPS}"
    resuming = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": checkpoint}
    second = None
    if devices < 2:
        yield Finding("note", "separate: training", "not tried, since separate pools need 2 GPUs")
    else:
        separate = common | {"placement.pools": {"actor": 1, "rollout": 1}}
        second = run_tiny(work / "separate", separate if first.failure else separate | resuming)
        yield from _judge("separate", second, f"on {where}")

    if first.failure:
        yield Finding("note", "save and resume", "not tried, since the first run failed")
        return
    if second is None or second.failure:
        second = run_tiny(work / "resumed", shared | resuming)
    yield _judge_resume(first, second)


def _judge(pools: str, run: TinyRun, where: str) -> Iterator[Finding]:
    if run.failure:
        yield Finding("problem", f"{pools}: training", run.failure, f"see {run.folder / 'driver.log'}")
        for check in "sync", "gap":
            yield Finding("note", f"{pools}: {check}", "not tried, since the run failed")
        return

    fault = _training_fault(run)
    trained = f"{len(run.steps)} steps of GRPO {where}, with finite gradients, in {duration(run.seconds)}"
    yield Finding("problem" if fault else "ok", f"{pools}: training", fault or trained)

    synced = "SGLang's parameters equal the trainer's, bit for bit"
    yield Finding("problem" if run.sync_failure else "ok", f"{pools}: sync", run.sync_failure or synced)

    gap = max(_metric(run, LOGPROB_GAP))
    fact = f"SGLang's and Megatron's log-probs differ by {gap:.2g}; the limit is {run.gap_limit:g}"
    if gap <= run.gap_limit and not run.path_failure:
        yield Finding("ok", f"{pools}: gap", fact)
    else:
        fix = "one of them computes wrongly here, and training would stop"
        yield Finding("problem", f"{pools}: gap", run.path_failure or fact, fix)


def _judge_resume(saved: TinyRun, resumed: TinyRun) -> Finding:
    subject = "save and resume"
    if resumed.failure:
        return Finding("problem", subject, resumed.failure, f"see {resumed.folder / 'driver.log'}")
    steps = _metric(resumed, "training/global_step")
    if steps != list(range(_STEPS + 1, 2 * _STEPS + 1)):
        return Finding("problem", subject, f"after a save at step {_STEPS}, the run took the steps {steps}")
    if not _are_equal(saved.last_weights, resumed.first_weights):
        return Finding("problem", subject, "the resumed weights differ from the saved ones")
    fault = _training_fault(resumed)
    fact = f"the weights of step {_STEPS} came back bit for bit, and training went on"
    return Finding("problem" if fault else "ok", subject, fault or fact)


def _training_fault(run: TinyRun) -> str:
    norms = _metric(run, "actor/grad_norm")
    if not all(0 < norm < math.inf for norm in norms):
        return f"the gradients' norms are {norms}"
    return "the weights did not change" if _are_equal(run.first_weights, run.last_weights) else ""


def _metric(run: TinyRun, name: str) -> list[float]:
    """Return a metric's value in each step. A value that was not finite is logged as null."""
    return [math.inf if step.get(name) is None else step[name] for step in run.steps]


def _are_equal(model: Path, other: Path) -> bool:
    tensors = _tensors(model)
    others = _tensors(other)
    return tensors.keys() == others.keys() and all(torch.equal(tensors[name], others[name]) for name in tensors)


def _tensors(model: Path) -> dict[str, torch.Tensor]:
    return {name: tensor for file in weight_files(model) for name, tensor in load_file(file).items()}


class _Echo(io.StringIO):
    """Writes text to a log, and shows it on a console too, indented so that it stands apart from the findings."""

    def __init__(self, log: TextIO, console: TextIO) -> None:
        super().__init__()
        self._log = log
        self._console = console
        self._is_at_line_start = True

    def write(self, text: str) -> int:
        if not self._log.closed:  # a library's logger may keep this stream beyond the run
            self._log.write(text)
        for piece in text.splitlines(keepends=True):
            if self._is_at_line_start:
                self._console.write(_INDENT)
            self._console.write(piece)
            self._is_at_line_start = piece.endswith("\n")
        return len(text)

    def flush(self) -> None:
        self._console.flush()


def run_tiny(folder: Path, overrides: Overrides) -> TinyRun:
    """Train the tiny task. A failure is recorded, not raised. What the run prints goes to stderr and to its folder."""
    observed = TinyRun(folder)
    began = time.monotonic()
    folder.mkdir(exist_ok=True)
    with (folder / "driver.log").open("w", buffering=1, errors="backslashreplace") as log:
        output = _Echo(log, sys.stderr)
        # The question is about this node, and not about a cluster that it may be in.
        with redirect_stdout(output), redirect_stderr(output), changed_environment({"RAY_ADDRESS": None}):
            try:
                _train(observed, overrides)
            except Exception as error:
                traceback.print_exc(file=log)
                observed.failure = _in_one_line(error)
    observed.seconds = time.monotonic() - began
    return observed


def _train(observed: TinyRun, overrides: Overrides) -> None:
    setup = prepare(load_config(None, overrides))
    assert setup.config.trainer.max_logprob_gap
    observed.gap_limit = setup.config.trainer.max_logprob_gap
    # The gap is judged afterwards, so that a wide one does not keep the other checks from running.
    values = {"trainer.max_logprob_gap": None, "trainer.default_local_dir": str(observed.folder)}
    with open_run(replace(setup, config=with_values(setup.config, values))) as run:
        try:
            run.rollout.check_paths(observed.gap_limit, run.actor)
        except RunError as error:
            observed.path_failure = " ".join(str(error).splitlines()[:2])
        run.actor.export(observed.first_weights).result()
        setup.flow(run)
        run.actor.export(observed.last_weights).result()
        try:
            _verify_sync(run, observed.last_weights)
        except RunError as error:
            observed.sync_failure = _in_one_line(error)
    observed.steps = [json.loads(line) for line in (observed.folder / "metrics.jsonl").read_text().splitlines()]


def _verify_sync(run: Run, exported: Path) -> None:
    rollout = run.rollout
    rollout.load_weights(run.actor).result()  # on a shared GPU, the export has released the engine's weights
    rollout.submit(
        "verify", Residence.WEIGHTS, lambda: rollout.group.call(RolloutWorker.verify, exported).result()
    ).result()


def _in_one_line(error: Exception) -> str:
    """Shorten a failure to one line. The first line of a worker's failure says who failed, and the last says why."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(dict.fromkeys([lines[0], lines[-1].strip()]))


def write_task(folder: Path) -> dict[str, Path]:
    """Write a tiny random model, prompts and a reward, so that nothing is downloaded. Return their config keys."""
    _write_model(folder / "model")
    rows = [{"prompt": [{"role": "user", "content": f"{n}+{n**3}="}]} for n in range(_PROMPTS)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(_REWARD)
    return {
        "model.path": folder / "model",
        "data.train_files": folder / "prompts.jsonl",
        "reward.custom_reward_function.path": folder / "reward.py",
    }


def _write_model(folder: Path) -> None:
    pieces = [*string.digits, *string.ascii_letters, *string.punctuation, _END]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)

    # With weights this large, logits are far from uniform, and an engine that computes wrongly shows in the gap.
    config = transformers.Qwen3Config(
        **_SHAPE, vocab_size=len(pieces), eos_token_id=pieces.index(_END), initializer_range=0.04
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.Qwen3ForCausalLM(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_file(model.state_dict(), folder / SINGLE_FILE, {"format": "pt"})
