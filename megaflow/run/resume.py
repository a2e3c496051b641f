"""Decide where a run starts, and clear its folder of whatever lies beyond that point without losing any of it."""

from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path

from megaflow.checkpoint.manifest import COMPANIONS, LORA, read_manifest, verify
from megaflow.checkpoint.store import Checkpoint, Retention, Store
from megaflow.config.saved import changes_since
from megaflow.config.schema import Config
from megaflow.errors import UserError, refuse
from megaflow.models.hub import read_spec
from megaflow.models.lora.base import as_facts
from megaflow.models.spec import ModelSpec
from megaflow.preflight.saved_rollouts import require_saved_steps
from megaflow.preflight.setup import Setup
from megaflow.roles.specs import TrainedModel
from megaflow.tracking.console import notice, say
from megaflow.tracking.folder import CONFIG_FILE, RunFolder
from megaflow.tracking.rollouts import set_aside_after


class NothingToDo(Exception):
    """The run is already where it was asked to get to."""


def retention(config: Config) -> Retention:
    trainer = config.trainer
    return Retention(trainer.max_actor_ckpt_to_keep, trainer.best_metric, trainer.best_mode == "max")


def find_start(setup: Setup, folder: RunFolder) -> Checkpoint | None:
    """Return the checkpoint to resume, or None to start from `model.path`."""
    trainer = setup.config.trainer
    store = Store(folder.path)
    assert trainer.total_training_steps
    checkpoint = None
    if trainer.resume_mode == "resume_path":
        assert trainer.resume_from_path
        checkpoint = _open_step(Path(trainer.resume_from_path).expanduser().absolute())
    elif trainer.resume_mode == "auto":
        if folder.final.exists() and folder.last_step() >= trainer.total_training_steps:
            raise NothingToDo(
                f"this run is finished: its {folder.last_step()} steps are done, and the model is in {folder.final}"
            )
        checkpoint, skipped = store.latest(verified=True)
        for reason in skipped:
            notice(f"skipped a checkpoint: {reason}")
        store.remove_unfinished()
        if checkpoint is None and (folder.last_step() or folder.final.exists() or store.folders()):
            raise UserError(
                f"{folder.path} already holds a run, with no checkpoint to resume. Choose another "
                "trainer.default_local_dir, or set the old run aside and start afresh with trainer.resume_mode=disable"
            )
    if checkpoint is not None:
        refuse(_mismatches(setup, checkpoint))
        stop = trainer.stop_after_step or trainer.total_training_steps
        if stop <= checkpoint.step and stop < trainer.total_training_steps:
            raise NothingToDo(
                f"this run is at step {checkpoint.step}; raise or remove trainer.stop_after_step to go on"
            )
        say(f"resuming after step {checkpoint.step}, from {checkpoint.folder}")
        if changes := changes_since(checkpoint.folder.parent / CONFIG_FILE, setup.config):
            notice(f"the weights and optimizer are the checkpoint's, but the config has changed: {'; '.join(changes)}")
    if trainer.rollouts_from:
        require_saved_steps(setup.config, first=checkpoint.step + 1 if checkpoint else 1)
    _rewind(setup, folder, checkpoint)
    return checkpoint


def _open_step(path: Path) -> Checkpoint:
    if not path.is_dir():
        raise UserError(f"trainer.resume_from_path={path} is not a folder")
    checkpoint = Checkpoint.open(path)
    if "step" not in checkpoint.manifest:
        raise UserError(
            f"trainer.resume_from_path should be a global_step_N folder; to start from just the weights in {path}, "
            "give it as model.path"
        )
    verify(path)
    return checkpoint


def _mismatches(setup: Setup, checkpoint: Checkpoint) -> Iterator[str]:
    config = setup.config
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
    trained = [role for role, spec in setup.roles.items() if isinstance(spec, TrainedModel)]
    for role in dict.fromkeys(trained + checkpoint.manifest["roles"]):
        if (role in trained) != (role in checkpoint.manifest["roles"]):
            yield f"either {folder} or this run has a {role}, but not both{way_out}"
        else:
            yield from _model_mismatches(folder / role, setup.models[role].spec)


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
        if before["base_fingerprint"] != now["base_fingerprint"]:
            yield f"{its} has adapters for other weights than those in {now['base']}; its base was {before['base']}"
        if differing := [name for name in now if now[name] != before[name] and not name.startswith("base")]:
            yield f"{its} has other adapters than this run's: they differ in {', '.join(differing)}"


def _rewind(setup: Setup, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
    """Leave in the folder only what leads up to the checkpoint."""
    store = Store(folder.path)
    store.remove_unfinished()
    is_own = checkpoint is not None and any(map(checkpoint.folder.samefile, store.folders().values()))
    step = checkpoint.step if checkpoint and is_own else -1
    later = [path for number, path in store.folders().items() if number > step]
    results = [folder.final, *([folder.adapter] if setup.models["actor"].spec.lora or folder.final.exists() else [])]
    later += [path for path in results if path.exists()]
    for path in *store.folders().values(), *results:
        if any(model.resolve().is_relative_to(path.resolve()) for model in setup.model_folders):
            raise UserError(f"this run reads its model from {path} and would replace it; set trainer.default_local_dir")
    if later or (not is_own and folder.last_step()):
        notice(f"what this run replaces is now in {folder.set_aside(later)}")
    rollouts = setup.config.trainer.rollout_data_dir
    if rollouts and (aside := set_aside_after(Path(rollouts).expanduser(), checkpoint.step if checkpoint else 0)):
        notice(f"the rollouts that this run replaces are now in {aside}")
    folder.drop_after(step)
    if checkpoint:
        folder.note_resume(checkpoint.step)
    if checkpoint and is_own and folder.last_step() < step:  # it ended between the save and the line of metrics
        folder.log(step, checkpoint.manifest["metrics"])
    store.tidy(replace(retention(setup.config), last=None))  # nothing is pruned until there is a new save
