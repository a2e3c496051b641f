"""Open a conversion's SOURCE: find the weights that a folder means, and check them against the architecture."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megaflow.checkpoint.manifest import COMPANIONS, LORA, MANIFEST, TENSORS, read_manifest, verify
from megaflow.checkpoint.store import LATEST, Store
from megaflow.errors import UserError, refuse
from megaflow.models.blocks import EMBEDDING, LM_HEAD, VALUE_HEAD
from megaflow.models.files import (
    INDEX_FILE,
    SINGLE_FILE,
    Shape,
    Storage,
    Tiled,
    dequantized,
    list_tensors,
    tensor_faults,
    untrained_among,
    weight_files,
)
from megaflow.models.hub import Model, kept_storage, read_spec
from megaflow.models.lora import fingerprint, from_facts, rows_of_sections
from megaflow.models.spec import ModelSpec, Weight
from megaflow.offline.convert.fsdp import read_fsdp, world_sizes
from megaflow.offline.convert.pickles import parsing
from megaflow.offline.convert.torch_dist import from_megatron, is_torch_dist, read_torch_dist
from megaflow.weights.merging import LowRank

HEAD_BIAS = "score.bias"  # verl's critics may have one; megaflow's do not
_FAULTS_SHOWN = 12
_COMPARED_ROWS = 4096


class SavedAdapters(NamedTuple):
    """A LoRA run's checkpoint, which has only the adapters."""

    model: Model  # with the checkpoint's config and tokenizer
    tensors: dict[str, Tiled]
    dtype: torch.dtype

    @classmethod
    def of(cls, role: Path) -> "SavedAdapters | None":
        """Return None unless the folder is a role of a LoRA run's checkpoint."""
        manifest = read_manifest(role) if (role / MANIFEST).exists() else {}
        if LORA not in manifest:
            return None
        config = role / COMPANIONS
        spec = read_spec(config, manifest["head"])
        spec = replace(spec, lora=from_facts(manifest[LORA], spec))
        model = Model(config, spec, storage=kept_storage(config, spec))
        return cls(model, read_torch_dist(role / TENSORS), getattr(torch, manifest["dtype"]))

    def find_base(self, name: str | None) -> Model:
        lora = self.model.spec.lora
        assert lora is not None
        try:
            base = Model.find(name or lora.base, self.model.spec.head, "--base" if name else "its base, model.path")
        except UserError as error:
            raise UserError(f"the checkpoint has only adapters, and {error}; name their base with --base") from None
        if fingerprint(base) != lora.base_fingerprint:
            raise UserError(f"{name or lora.base} is not the model that these adapters were trained on")
        return base

    def merged(self, base: dict[Weight, Tiled]) -> dict[Weight, Tiled]:
        """Return the weights with their updates, in the run's type. They are computed as they are read."""
        spec = self.model.spec
        assert spec.lora is not None
        updates: dict[Weight, Callable[[], LowRank]] = {}
        for target in spec.lora.targets:
            factors = [self.tensors[f"{target.name}.{factor}"] for factor in ("lora_A", "lora_B")]
            by_expert = enumerate(zip(*(factor.unbind() for factor in factors), strict=True))
            sections = rows_of_sections(spec, target)
            for expert, (down, up) in by_expert if target.is_of_experts else [(None, factors)]:
                for kind, rows in sections.items():
                    read = partial(_read_update, down, up, rows, spec.lora.scale(target))
                    updates[Weight(kind, target.layer, expert)] = read
        head = {Weight(VALUE_HEAD): self.tensors[VALUE_HEAD.name]} if spec.head == "value" else {}
        stored = base | head
        return {weight: self._in_own_type(weight, stored[weight], updates.get(weight)) for weight in spec.weights()}

    def _in_own_type(self, weight: Weight, base: Tiled, update: Callable[[], LowRank] | None) -> Tiled:
        if weight.kind.is_buffer or (update is None and base.dtype == self.dtype):
            return base

        def merged_rows(first: int, count: int) -> Tensor:
            rows = base.narrow(0, first, count).read().to(self.dtype)
            if update:
                update().add_to(rows, first, 0)
            return rows

        return Tiled.computed(base, base.shape, merged_rows, self.dtype)


def _read_update(down: Tiled, up: Tiled, rows: Tensor, scale: float) -> LowRank:
    return LowRank(down.read(), up.read(), rows, scale)


class SourceModel(NamedTuple):
    """A model whose tensors have been checked against its architecture, but not yet read."""

    model: Model
    weights: dict[Weight, Tiled]  # in the architecture's order
    others: dict[str, Tiled]  # passed through under their stored names: what is not trained, and a value head's bias
    description: str = ""  # of where it is from, for the console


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
    """Open the adapters' base model, with the adapters merged into its weights."""
    base = adapters.find_base(base_name)
    opened = open_source(base.checkpoint or base.folder, None, adapters.dtype)
    model = replace(adapters.model, spec=replace(adapters.model.spec, lora=None))
    return SourceModel(model, adapters.merged(opened.weights), opened.others, f"adapters, and {opened.description}")


def open_source(role: Path, hf_config: Path | None, dequantized_dtype: torch.dtype) -> SourceModel:
    """Open a folder of weights in any known format. `hf_config` has its config.json, if it has none itself."""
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
    return _checked(stored, config, is_megatron, dequantized_dtype)._replace(description=description)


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


def _checked(stored: dict[str, Tiled], config: Path, is_megatron: bool, dequantized_dtype: torch.dtype) -> SourceModel:
    """Match stored tensors with the architecture's own list, and refuse whatever differs from it."""
    language, value = (LM_HEAD.megatron, VALUE_HEAD.megatron) if is_megatron else (LM_HEAD.name, VALUE_HEAD.name)
    stored = dict(stored)
    if language in stored and stored[language].shape[:1] == (1,):  # verl puts a critic's head in the output layer
        stored[value] = stored.pop(language)
        if (bias := language.replace("weight", "bias")) in stored:
            stored[HEAD_BIAS] = stored.pop(bias)
    try:
        architectures = json.loads((config / "config.json").read_bytes()).get("architectures") or [""]
        is_value = value in stored or (language not in stored and architectures[0].endswith("Classification"))
        spec = read_spec(config, "value" if is_value else "language")
    except Exception as error:  # transformers has error classes of its own for a bad field
        raise UserError(f"{config / 'config.json'}: {error}") from None

    stored = dequantized(stored, spec.quantization, dequantized_dtype)
    head = {HEAD_BIAS: stored.pop(HEAD_BIAS)} if is_value and HEAD_BIAS in stored else {}
    checked = (_of_megatron if is_megatron else _of_huggingface)(stored, config, spec)
    checked.others.update(head)
    _refuse(_gaps(checked.others))
    return checked


def _of_megatron(stored: dict[str, Tiled], config: Path, spec: ModelSpec) -> SourceModel:
    model = Model(config, spec, storage=kept_storage(config, spec))
    tensors = from_megatron(stored, spec)
    _check(tensors, {weight.name: spec.shape(weight.kind) for weight in spec.weights()}, spec, Storage())
    return SourceModel(model, {weight: tensors[weight.name] for weight in spec.weights()}, model.untrained_tensors())


def _of_huggingface(stored: dict[str, Tiled], config: Path, spec: ModelSpec) -> SourceModel:
    """Check tensors under the names in Hugging Face's files, or under those in memory, which FSDP's shards keep."""
    storage = Storage.of(stored, spec)
    untrained = untrained_among(stored, spec)
    tensors = {name: tensor for name, tensor in stored.items() if name not in untrained}
    for router in (weight for weight in spec.weights() if weight.kind.megatron.endswith("router.weight")):
        if (in_memory := f"model.layers.{router.layer}.mlp.gate.weight") in tensors:  # Mixtral's files rename it
            tensors[router.name] = tensors.pop(in_memory)
    _check(tensors, storage.shapes(spec), spec, storage)
    model = Model(config, spec, storage=storage.as_published(spec))
    return SourceModel(model, storage.weights_in(tensors, spec), untrained)


def _check(tensors: dict[str, Tiled], expected: dict[str, Shape], spec: ModelSpec, storage: Storage) -> None:
    """Leave a tied matrix only under the embedding's name, and refuse whatever then differs from `expected`."""
    head_name = storage.rename(LM_HEAD.name)
    embedding_name = storage.rename(EMBEDDING.name)
    if spec.tied and head_name in tensors:
        copy = tensors.pop(head_name)
        if not _equal(tensors.setdefault(embedding_name, copy), copy):
            raise UserError(f"config.json ties {head_name} to {embedding_name}, but the stored tensors differ")
    _refuse([*tensor_faults(expected, tensors, spec.family), *_gaps(tensors)])


def _gaps(tensors: dict[str, Tiled]) -> list[str]:
    return [f"a part of the tensor {name} is in no shard" for name, tensor in tensors.items() if not tensor.is_whole]


def _refuse(faults: list[str]) -> None:
    if len(faults) > _FAULTS_SHOWN:  # both ends, so that misnamed tensors show as missing and as unknown
        shown = [*faults[: _FAULTS_SHOWN // 2], "...", *faults[-_FAULTS_SHOWN // 2 :]]
        raise UserError(f"{len(faults)} problems:\n" + "\n".join(f"  - {fault}" for fault in shown))
    refuse(faults)


def _equal(one: Tiled, other: Tiled) -> bool:
    if one == other or (one.shape, one.dtype) != (other.shape, other.dtype):
        return one == other
    return all(
        torch.equal(*(tensor.narrow(0, row, _COMPARED_ROWS).read().view(torch.uint8) for tensor in (one, other)))
        for row in range(0, one.shape[0], _COMPARED_ROWS)
    )
