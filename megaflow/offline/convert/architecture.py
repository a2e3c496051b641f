"""Bring stored tensors to the architecture's own list, and refuse whatever differs from it."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from megaflow.errors import UserError, refuse
from megaflow.models.blocks import EMBEDDING, LM_HEAD, VALUE_HEAD
from megaflow.models.files import Shape, Storage, Tiled, dequantized, tensor_faults, untrained_among
from megaflow.models.hub import Model, kept_storage, read_spec
from megaflow.models.spec import ModelSpec, Weight
from megaflow.offline.convert.megatron_keys import from_megatron

HEAD_BIAS = "score.bias"  # verl's critics may have one; megaflow's do not
_FAULTS_SHOWN = 12
_COMPARED_ROWS = 4096


class Checked(NamedTuple):
    model: Model
    weights: dict[Weight, Tiled]  # in the architecture's order
    others: dict[str, Tiled]  # by their stored names: what is not trained, and a value head's bias


def checked_model(stored: dict[str, Tiled], config: Path, is_megatron: bool, dequantized_dtype: torch.dtype) -> Checked:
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


def _of_megatron(stored: dict[str, Tiled], config: Path, spec: ModelSpec) -> Checked:
    model = Model(config, spec, storage=kept_storage(config, spec))
    tensors = from_megatron(stored, spec)
    _check(tensors, {weight.name: spec.shape(weight.kind) for weight in spec.weights()}, spec, Storage())
    return Checked(model, {weight: tensors[weight.name] for weight in spec.weights()}, model.untrained_tensors())


def _of_huggingface(stored: dict[str, Tiled], config: Path, spec: ModelSpec) -> Checked:
    """The tensors are those of files, or those of transformers' model in memory, as FSDP's shards hold them."""
    storage = Storage.of(stored, spec)
    untrained = untrained_among(stored, spec)
    tensors = {name: tensor for name, tensor in stored.items() if name not in untrained}
    for router in (weight for weight in spec.weights() if weight.kind.megatron.endswith("router.weight")):
        if (in_memory := f"model.layers.{router.layer}.mlp.gate.weight") in tensors:  # Mixtral's files rename it
            tensors[router.name] = tensors.pop(in_memory)
    _check(tensors, storage.shapes(spec), spec, storage)
    return Checked(
        Model(config, spec, storage=storage.as_published(spec)), storage.weights_in(tensors, spec), untrained
    )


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
