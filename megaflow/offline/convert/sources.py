"""Work out what a folder is, and which weights it means."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from megaflow.checkpoint.manifest import COMPANIONS, MANIFEST, TENSORS, read_manifest, verify
from megaflow.checkpoint.store import LATEST, Store
from megaflow.errors import UserError
from megaflow.models.files import INDEX_FILE, SINGLE_FILE, Tiled, list_tensors, weight_files
from megaflow.models.hub import Model
from megaflow.models.spec import Weight
from megaflow.offline.convert.adapters import SavedAdapters
from megaflow.offline.convert.architecture import checked_model
from megaflow.offline.convert.fsdp import read_fsdp, world_sizes
from megaflow.offline.convert.pickles import parsing
from megaflow.offline.convert.torch_dist import is_torch_dist, read_torch_dist


class SourceModel(NamedTuple):
    description: str
    model: Model
    weights: dict[Weight, Tiled]  # checked against the architecture
    others: dict[str, Tiled]  # which pass through unchanged


def find_role(folder: Path, say: Callable[[str], None]) -> Path:
    """Return the folder of the one model that a run, a step or a role means, once its files are known to be whole."""
    step = _step_of(folder, say)
    role = _role_of(step)
    is_verified = step != folder  # choosing among a run's steps has read their files
    if (role / MANIFEST).exists() and not is_verified:
        verify(role)
    elif role.name == TENSORS and (role.parent / MANIFEST).exists():
        verify(role.parent)
    return role


def open_merged(adapters: SavedAdapters, base_name: str | None) -> SourceModel:
    base = adapters.find_base(base_name)
    opened = open_source(base.checkpoint or base.folder, None, adapters.dtype)
    model = replace(adapters.model, spec=replace(adapters.model.spec, lora=None))
    return SourceModel(f"adapters, and {opened.description}", model, adapters.merged(opened.weights), opened.others)


def open_source(role: Path, hf_config: Path | None, dequantized_dtype: torch.dtype = torch.bfloat16) -> SourceModel:
    if (role / "lora_train_meta.json").exists():
        raise UserError(
            f"{role} is from a LoRA run of verl's, whose adapters are not merged; "
            "its folder lora_adapter can be a run's model.lora.adapter_path"
        )
    # verl's newer layout has in `model/` what the older one has in the role's folder.
    inner = role / "model" if (role / "model").is_dir() and not _has_weights(role) else role
    description, stored, is_megatron = _read(inner)
    # Megatron's own folder may have been named, with the config beside it.
    places = [inner / COMPANIONS, inner, *([inner.parent / COMPANIONS] if inner.name == TENSORS else [])]
    config = hf_config or next((place for place in places if (place / "config.json").exists()), None)
    if config is None:
        raise UserError(f"{role} has no config.json; name a folder that has the model's with --hf_config")
    if not (config / "config.json").is_file():
        raise UserError(f"--hf_config {config} is not a folder with a config.json")
    return SourceModel(description, *checked_model(stored, config, is_megatron, dequantized_dtype))


def _read(folder: Path) -> tuple[str, dict[str, Tiled], bool]:
    if world_sizes(folder):
        return f"the FSDP shards in {folder}", read_fsdp(folder), False
    for place in folder / TENSORS, folder:
        # It holds only the optimizer when verl saves the weights in Hugging Face's format.
        if (is_torch_dist(place) or (place.name == TENSORS and place.is_dir())) and (stored := read_torch_dist(place)):
            return f"the Megatron checkpoint in {place}", stored, True
    for place in folder, folder / COMPANIONS:
        if _has_weights(place):
            return f"the Hugging Face model in {place}", list_tensors(weight_files(place)), False
    raise UserError(
        f"{folder} holds no weights that can be converted: no Megatron torch_dist checkpoint of a model, "
        f"no FSDP shards (model_world_size_N_rank_K.pt), no {SINGLE_FILE} and no {INDEX_FILE}"
    )


def _has_weights(folder: Path) -> bool:
    return (folder / SINGLE_FILE).exists() or (folder / INDEX_FILE).exists()


def _step_of(folder: Path, say: Callable[[str], None]) -> Path:
    """Return the step that a run folder means. Any other folder means itself."""
    store = Store(folder)
    steps = list(store.folders().values())
    if any(map(_is_ours, steps)):
        if _has_weights(folder / "final"):  # a run that starts again sets it aside, so no step is newer
            say("Taking final, since the run has finished")
            return folder / "final"
        checkpoint, skipped = store.latest(verified=True)
        for reason in skipped:
            say(f"Skipping a step: {reason}")
        if checkpoint is None:
            raise UserError(f"{folder} has no complete step")
        say(f"Taking {checkpoint.folder.name}, the run's last complete step")
        return checkpoint.folder
    if (folder / LATEST).exists():
        with parsing(folder / LATEST):
            text = (folder / LATEST).read_text().strip()
            # The second spelling and `release` are Megatron-LM's.
            names = [text] if text == "release" else [f"global_step_{int(text)}", f"iter_{int(text):07}"]
        for name in names:
            if (folder / name).is_dir():
                say(f"Taking {name}, which {LATEST} names")
                return folder / name
        raise UserError(f"{folder / LATEST} names {names[0]}, which is missing")
    if steps:
        raise UserError(f"{folder} has no {LATEST}; name one of its steps, such as {steps[-1]}")
    if _has_weights(folder / "final") and not _has_weights(folder):
        say("Taking final, since the run saved no steps")
        return folder / "final"
    return folder


def _role_of(folder: Path) -> Path:
    """Return the role that a folder means. A step means its actor."""
    if not any((folder / role).is_dir() for role in ("actor", "critic")):
        return folder
    if _is_ours(folder):
        read_manifest(folder)
    if not (folder / "actor").is_dir():
        raise UserError(f"{folder} has no actor; to convert its critic, name {folder / 'critic'}")
    return folder / "actor"


def _is_ours(step: Path) -> bool:
    return (step / MANIFEST).exists() or any(step.glob(f"*/{MANIFEST}"))
