"""Decide where a run starts, and clear its folder of whatever lies beyond that point without losing any of it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from megaflow.checkpoint.manifest import COMPANIONS, LORA, read_manifest, verify
from megaflow.checkpoint.store import Checkpoint, Retention, Store
from megaflow.config.schema import Config
from megaflow.errors import UserError, refuse
from megaflow.models.hub import Model, find_folder, read_spec
from megaflow.models.lora import as_facts
from megaflow.models.spec import ModelSpec
from megaflow.preflight.flow import BUILT_IN
from megaflow.preflight.identity import (
    TRAIN_FILES,
    VAL_FILES,
    Change,
    Identity,
    adapter_hash,
    changes_between,
    identity_of,
    model_keys,
    named_files,
    weights_hash,
)
from megaflow.preflight.models import folders_of
from megaflow.preflight.review import Review
from megaflow.preflight.saved_rollouts import require_saved_steps
from megaflow.preflight.setup import Setup
from megaflow.roles.specs import TrainedModel
from megaflow.run.starts import checkpoints_identity, latest_identity
from megaflow.tracking.console import notice, say
from megaflow.tracking.folder import RunFolder, last_logged_step
from megaflow.tracking.rollouts import StepFiles

_LENGTH_KEYS = "trainer.total_training_steps", "trainer.total_epochs"
_REWARD_KEYS = "reward.scorer", "reward.custom_reward_function.path", "reward.reward_model.model_path"
# The keys that begin so do not decide which model a run makes, but for those in the second list.
_BOOKKEEPING = "trainer.", "placement.", "global_profiler."
_NOT_BOOKKEEPING = *_LENGTH_KEYS, "trainer.seed", "trainer.critic_warmup", "trainer.rollouts_from"
# Nor do those that only trade memory for time. The plan chooses them anew at each start.
_OF_MEMORY = re.compile(
    r".*\.((param|grad|optimizer)_offload|recompute_\w+|(ppo|log_prob)_max_token_len_per_gpu|replicas_per_gpu)$"
)
# The keys that begin so have no part in making a response or an episode, but for those in the second list.
_NOT_OF_SAMPLING = (
    *_BOOKKEEPING,
    *("actor.", "critic.", "ref.", "algorithm.", "distillation.", "roles.", "rollout.val_kwargs.", VAL_FILES),
    *("data.train_batch_size", "rollout.tensor_model_parallel_size", "rollout.gpu_memory_utilization"),
)
_OF_SAMPLING = "actor.router_replay.", "trainer.env_vars."


class NothingToDo(Exception):
    """The run is already where it was asked to get to."""


@dataclass
class Start:
    """Where a start goes on from, and what it has to tell the user of that."""

    checkpoint: Checkpoint | None = None  # without one, it starts from `model.path`
    keeps_samples: bool = False  # whether what the checkpoint had sampled ahead is what this start would sample
    notes: list[str] = field(default_factory=list)
    unlisted_files: list[Path] = field(default_factory=list)  # the run's own step files that its folder does not list


def retention(config: Config) -> Retention:
    trainer = config.trainer
    return Retention(trainer.max_actor_ckpt_to_keep, trainer.best_metric, trainer.best_mode == "max")


def begin_start(setup: Setup, folder: RunFolder) -> Start:
    """Choose the start, say what it is, and make the folder ready for it."""
    start = _choose_start(setup, setup.identity, verified=True)
    if start.checkpoint:
        say(_resuming(start.checkpoint))
    for line in start.notes:
        notice(line)
    _rewind(setup, folder, start)
    return start


def planned_start(review: Review) -> list[str]:
    """Return what `begin_start` would say, or refuse as it would. Nothing is written, and no checksum is verified."""
    trainer = review.config.trainer
    if not (review.models and trainer.total_training_steps) or trainer.val_only:
        return []
    is_used = trainer.resume_mode == "resume_path" or any(_run_folder(review).glob("*"))
    try:
        now = identity_of(review, named_files(review.config)) if is_used else Identity({})
        start = _choose_start(review, now, verified=False)
    except NothingToDo as reason:
        return [str(reason)]
    return [_resuming(start.checkpoint), *start.notes] if start.checkpoint else start.notes


def _choose_start(review: Review, now: Identity, verified: bool) -> Start:
    trainer = review.config.trainer
    folder = _run_folder(review)
    start = Start()
    if trainer.resume_mode == "resume_path":
        assert trainer.resume_from_path
        start.checkpoint = _open_step(Path(trainer.resume_from_path).expanduser().absolute(), verified)
    elif trainer.resume_mode == "auto" and folder.is_dir():
        start = _start_in_used_folder(review, now, verified)
    for path in _replaceable(review):
        if any(model.resolve().is_relative_to(path.resolve()) for model in folders_of(review.models)):
            raise UserError(f"this run reads its model from {path} and would replace it; set trainer.default_local_dir")
    if start.checkpoint:
        _check_resume(review, now, start)
    if trainer.rollouts_from:
        require_saved_steps(review.config, first=start.checkpoint.step + 1 if start.checkpoint else 1)
    refuse(_step_file_faults(review, start))
    return start


def _start_in_used_folder(review: Review, now: Identity, verified: bool) -> Start:
    folder = _run_folder(review)
    store = Store(folder)
    final = folder / "final"
    last_step = last_logged_step(folder)
    before = latest_identity(folder)
    changes = changes_between(_with_known_weights(review, before, now), now) if before else []
    if final.exists() and last_step >= (review.config.trainer.total_training_steps or 0):
        if before and any(_decides_result(change, before, now) for change in changes):
            raise UserError(f"{folder} holds another run, which is finished: {_listed(changes)}. {_ways_on(final)}")
        since = f". Since then: {_listed(changes)}" if changes else ""
        raise NothingToDo(f"this run is finished: its {last_step} steps are done, and the model is in {final}{since}")
    checkpoint, skipped = store.latest(verified)
    notes = [f"skipped a checkpoint: {reason}" for reason in skipped]
    if checkpoint is None and (last_step or final.exists() or store.holds_more_than_unfinished()):
        differences = f" It differs from this one: {_listed(changes)}." if changes else ""
        ways_on = _ways_on(final if final.exists() else None)
        raise UserError(f"{folder} already holds a run, with no checkpoint to resume.{differences} {ways_on}", *notes)
    if checkpoint is None and changes:
        notes.append(f"the last start in this folder trained nothing. Since then: {_listed(changes)}")
    return Start(checkpoint, notes=notes)


def _check_resume(review: Review, now: Identity, start: Start) -> None:
    """Refuse a checkpoint that is another run's. Otherwise, note all that has changed since it was saved."""
    checkpoint = start.checkpoint
    assert checkpoint
    trainer = review.config.trainer
    before = _with_known_weights(review, checkpoints_identity(checkpoint), now)
    changes = changes_between(before, now)
    changed = {change.subject for change in changes if not change.is_move}
    faults = list(_mismatches(review, checkpoint))
    actor = checkpoint.folder / "actor"
    ways_on = _ways_on(None if LORA in read_manifest(actor) else actor)
    if any(_began_with_other_weights(key, before, now) for key in changed & _starting_keys(review)):
        faults.append(f"{checkpoint.folder} is of a run that began with other weights: {_listed(changes)}. {ways_on}")
    elif trainer.resume_mode == "auto" and _is_another_task(review, before, now, changed):
        faults.append(
            f"{checkpoint.folder} is of a run on another task: {_listed(changes)}. {ways_on}. To go on from it all the "
            f"same, set trainer.resume_mode=resume_path and trainer.resume_from_path={checkpoint.folder}"
        )
    refuse(faults)
    assert trainer.total_training_steps
    stop = trainer.stop_after_step or trainer.total_training_steps
    if stop <= checkpoint.step and stop < trainer.total_training_steps:
        since = f". Since then: {_listed(changes)}" if changes else ""
        raise NothingToDo(
            f"this run is at step {checkpoint.step}; raise or remove trainer.stop_after_step to go on{since}"
        )
    if changes:
        start.notes.append(f"the weights and optimizer are the checkpoint's, but since then: {_listed(changes)}")
    start.keeps_samples = before.is_complete and not any(map(_makes_samples, changed))
    if not start.keeps_samples and checkpoint.has_samples:
        start.notes.append("what the checkpoint had sampled ahead is sampled anew, to fit this start's files and keys")


def _with_known_weights(review: Review, before: Identity, now: Identity) -> Identity:
    """Where only a config tells of the earlier start, look at the weights that are still at its paths."""
    if before.is_complete:
        return before
    weights = {}
    models = model_keys(review)
    for key in now.weights:
        path = before.keys.get(key)
        if isinstance(path, str) and path != now.keys.get(key):
            with suppress(UserError, OSError):
                if key in models:
                    weights[key] = weights_hash(Model.find(path, models[key].spec.head, key, needs_weights=False))
                else:
                    weights[key] = adapter_hash(find_folder(path, key, with_weights=False))
    return replace(before, weights=weights)


def _starting_keys(review: Review) -> set[str]:
    """Return the keys of the weights that a checkpoint takes the place of. A change in these could have no effect."""
    trained = [role for role in review.roles.values() if isinstance(role, TrainedModel)]
    return {role.own_path_key for role in trained} | {f"{role.lora_key}.adapter_path" for role in trained}


def _began_with_other_weights(key: str, before: Identity, now: Identity) -> bool:
    if key in before.weights and key in now.weights:
        return before.weights[key] != now.weights[key]
    return key.endswith(".adapter_path") and (before.keys.get(key) is None) != (now.keys.get(key) is None)


def _is_another_task(review: Review, before: Identity, now: Identity, changed: set[str]) -> bool:
    """Tell a second experiment in the same folder from a run whose data or reward has been mended."""
    if "flow" in changed and before.keys["flow"] in BUILT_IN and now.keys["flow"] in BUILT_IN:
        return True
    if TRAIN_FILES not in changed or TRAIN_FILES not in before.data.keys() & now.data.keys():
        return False
    if (_run_folder(review) / "final").exists():  # more data alone would make a finished run look unfinished
        return True
    renamed = {key for key in changed if before.keys.get(key) != now.keys.get(key)}
    return TRAIN_FILES in renamed and not renamed.isdisjoint(_REWARD_KEYS)


def _decides_result(change: Change, before: Identity, now: Identity) -> bool:
    key = change.subject
    if change.is_move or _OF_MEMORY.match(key) or (key.startswith(_BOOKKEEPING) and key not in _NOT_BOOKKEEPING):
        return False
    # A config alone does not tell a number that the user has since left out from a default.
    return before.is_complete or now.keys.get(key) is not None or type(before.keys.get(key)) not in (int, float)


def _makes_samples(subject: str) -> bool:
    if _OF_MEMORY.match(subject):
        return False
    return subject.endswith(".py") or not subject.startswith(_NOT_OF_SAMPLING) or subject.startswith(_OF_SAMPLING)


def _listed(changes: list[Change]) -> str:
    return "; ".join(change.words for change in changes)


def _ways_on(weights: Path | None) -> str:
    further = f" (with model.path={weights}, that trains its model further)" if weights else ""
    return (
        f"Choose another trainer.default_local_dir{further}, or set the old run aside and start afresh with "
        "trainer.resume_mode=disable"
    )


def _resuming(checkpoint: Checkpoint) -> str:
    return f"resuming after step {checkpoint.step}, from {checkpoint.folder}"


def _run_folder(review: Review) -> Path:
    return Path(review.config.trainer.default_local_dir).expanduser().absolute()


def _step_file_faults(review: Review, start: Start) -> Iterator[str]:
    """Refuse a folder for rollouts or samples in which the run would meet someone else's file."""
    trainer = review.config.trainer
    folder = _run_folder(review)
    files = StepFiles(trainer, folder)
    if len({os.path.realpath(path) for path in files.folders.values()}) < len(files.folders):
        yield f"{' and '.join(files.folders)} both get a <step>.jsonl, so they should be two folders"
    first = start.checkpoint.step + 1 if start.checkpoint else 0
    steps = range(first, (trainer.total_training_steps or 0) + 1)
    before = latest_identity(folder)
    for key, path in files.folders.items():
        named = files.named_as_steps(key)
        if before and not before.is_complete and Path(str(before.keys.get(key))).expanduser() == path:
            reached = last_logged_step(folder) + 1
            start.unlisted_files += [file for file, step in named.items() if step <= reached and file.is_file()]
        met = [file for file, step in named.items() if step in steps and file not in start.unlisted_files]
        if names := [file.name for file in met if not files.is_own(file)]:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            yield (
                f"{key}={path} holds {', '.join(names[:3])}{more}, which this run did not write and would replace; "
                "choose another folder, or move them away"
            )


def _open_step(path: Path, verified: bool) -> Checkpoint:
    if not path.is_dir():
        raise UserError(f"trainer.resume_from_path={path} is not a folder")
    checkpoint = Checkpoint.open(path)
    if "step" not in checkpoint.manifest:
        raise UserError(
            f"trainer.resume_from_path should be a global_step_N folder; to start from just the weights in {path}, "
            "give it as model.path"
        )
    if verified:
        verify(path)
    return checkpoint


def _mismatches(review: Review, checkpoint: Checkpoint) -> Iterator[str]:
    config = review.config
    folder = checkpoint.folder
    way_out = (
        f"; to start from just its weights, set model.path={folder / 'actor'} and another trainer.default_local_dir"
    )
    if LORA in read_manifest(folder / "actor"):
        way_out = "; to start from just its adapters, give what `megaflow convert --to adapter` makes to a new run"
    if checkpoint.step > (config.trainer.total_training_steps or 0):
        yield f"{folder} is past this run's {config.trainer.total_training_steps} steps"
    if checkpoint.manifest["dtype"] != config.model.dtype:
        yield f"{folder} was trained with model.dtype={checkpoint.manifest['dtype']}, not {config.model.dtype}{way_out}"
    trained = [role for role, spec in review.roles.items() if isinstance(spec, TrainedModel)]
    for role in dict.fromkeys(trained + checkpoint.manifest["roles"]):
        if (role in trained) != (role in checkpoint.manifest["roles"]):
            yield f"either {folder} or this run has a {role}, but not both{way_out}"
        else:
            yield from _model_mismatches(folder / role, review.models[role].spec)


def _model_mismatches(role: Path, wanted: ModelSpec) -> Iterator[str]:
    manifest = read_manifest(role)
    saved = read_spec(role / COMPANIONS, manifest["head"])
    its = f"the {role.name} in {role.parent}"
    names = [field.name for field in fields(saved) if field.compare]
    if differing := [name for name in names if getattr(saved, name) != getattr(wanted, name)]:
        yield f"{its} is another model than this run's: they differ in {', '.join(differing)}"
    elif (LORA in manifest) != (wanted.lora is not None):
        yield f"{its} was trained {'with' if LORA in manifest else 'without'} LoRA, unlike this run's"
    elif wanted.lora:
        before = manifest[LORA]
        now = as_facts(wanted.lora)
        if now["base_fingerprint"] not in (before["base_fingerprint"], ""):  # a plan takes none
            yield f"{its} has adapters for other weights than those in {now['base']}; its base was {before['base']}"
        if differing := [name for name in now if now[name] != before[name] and not name.startswith("base")]:
            yield f"{its} has other adapters than this run's: they differ in {', '.join(differing)}"


def _replaceable(review: Review) -> list[Path]:
    """Return the checkpoints and the results in the run folder, which the run may move or prune."""
    folder = _run_folder(review)
    steps = Store(folder).folders().values() if folder.is_dir() else ()
    has_adapter = review.models["actor"].spec.lora or (folder / "final").exists()
    return [*steps, folder / "final", *([folder / "adapter"] if has_adapter else [])]


def _rewind(setup: Setup, folder: RunFolder, start: Start) -> None:
    """Leave in the folder only what leads up to the checkpoint."""
    checkpoint = start.checkpoint
    store = Store(folder.path)
    store.remove_unfinished()
    is_own = checkpoint is not None and any(map(checkpoint.folder.samefile, store.folders().values()))
    step = checkpoint.step if checkpoint and is_own else -1
    kept = [path for number, path in store.folders().items() if number <= step]
    later = [path for path in _replaceable(setup) if path.exists() and path not in kept]
    if later or (not is_own and folder.last_step()):
        notice(f"what this run replaces is now in {folder.set_aside(later)}")
    files = StepFiles(setup.config.trainer, folder.path)
    files.adopt(start.unlisted_files)
    for aside in files.set_aside_after(checkpoint.step if checkpoint else -1):
        notice(f"the rollouts or samples that this run replaces are now in {aside}")
    folder.drop_after(step)
    if checkpoint:
        folder.note_resume(checkpoint.step)
    if checkpoint and is_own and folder.last_step() < step:  # it ended between the save and the line of metrics
        folder.log(step, checkpoint.manifest["metrics"])
    store.tidy(replace(retention(setup.config), last=None))  # nothing is pruned until there is a new save
