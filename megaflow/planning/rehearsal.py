"""`megaflow doctor --run`: train a tiny model on this node's devices, and say what held."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

from megaflow.algorithms.gap import LOGPROB_GAP
from megaflow.models.files import weight_files
from megaflow.planning.doctor import Finding, compilers
from megaflow.planning.tiny_run import TinyRun, run_tiny
from megaflow.planning.tiny_task import write_task
from megaflow.tracking.console import duration, notice
from megaflow.tracking.gpus import survey_gpus

_STEPS = 2  # before the save, and again after it
_RECIPE = [
    "algorithm.adv_estimator=grpo",
    "data={train_batch_size:4,max_response_length:8}",
    "actor={ppo_max_token_len_per_gpu:256,optim:{lr:1e-4}}",
    "actor.megatron={param_offload:true,grad_offload:true,optimizer_offload:true}",  # as a large model would need
    "actor.entropy_coeff=0.01",  # a gradient, even if all responses score the same
    "rollout={n:4,top_p:0.98,gpu_memory_utilization:0.7}",  # top_p needs a kernel that FlashInfer compiles
    "rollout.checkpoint_engine.update_weights_bucket_megabytes=4",  # several rounds
    "+rollout.engine_kwargs.sglang={max_total_tokens:1024,cuda_graph_max_bs_prefill:16}",
    "reward.num_workers=1",
    f"trainer={{total_training_steps:{2 * _STEPS},call_timeout_s:1800}}",
]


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
    common = [*_RECIPE, f"trainer={{device:{'cuda' if gpus else 'cpu'},n_gpus_per_node:{devices}}}"]
    common += [f"{key}={_quoted(path)}" for key, path in write_task(work).items()]
    shared = [*common, *(f"{role}.tensor_model_parallel_size={devices}" for role in ("actor.megatron", "rollout"))]

    first = run_tiny(work / "shared", [*shared, f"trainer.stop_after_step={_STEPS}"])
    yield from _judge("shared", first, f"at TP {devices} on {where}")

    checkpoint = first.folder / f"global_step_{_STEPS}"
    resuming = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={_quoted(checkpoint)}"]
    second = None
    if devices < 2:
        yield Finding("note", "separate: training", "not tried, since separate pools need 2 GPUs")
    else:
        separate = [*common, "placement.pools={actor:1,rollout:1}"]
        second = run_tiny(work / "separate", separate if first.failure else [*separate, *resuming])
        yield from _judge("separate", second, f"on {where}")

    if first.failure:
        yield Finding("note", "save and resume", "not tried, since the first run failed")
        return
    if second is None or second.failure:
        second = run_tiny(work / "resumed", [*shared, *resuming])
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


def _quoted(path: Path) -> str:
    """Quote a path as a value in Hydra's grammar."""
    return "'" + str(path).replace("'", "\\'") + "'"
