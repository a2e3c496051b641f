"""Bring stored tensors to the architecture's own list, and refuse whatever differs from it."""

import json
from pathlib import Path

import torch

from megaflow.errors import UserError, refuse
from megaflow.models.blocks import EMBEDDING, LM_HEAD, VALUE_HEAD
from megaflow.models.hub import Model, read_spec, tensor_faults
from megaflow.models.spec import ModelSpec
from megaflow.offline.convert.megatron_keys import from_megatron
from megaflow.offline.convert.tiles import Tiled

HEAD_BIAS = "score.bias"  # verl's critics may have one; megaflow's do not
_FAULTS_SHOWN = 12
_COMPARED_ROWS = 4096


def checked_model(stored: dict[str, Tiled], config: Path, is_megatron: bool) -> tuple[Model, dict[str, Tiled]]:
    """Check the tensors, and return them under Hugging Face's names, in the architecture's order."""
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

    tensors = from_megatron(stored, spec) if is_megatron else _split_experts(stored, spec)
    head = {HEAD_BIAS: tensors.pop(HEAD_BIAS)} if is_value and HEAD_BIAS in tensors else {}
    if spec.tied and LM_HEAD.name in tensors:
        copy = tensors.pop(LM_HEAD.name)
        if not _equal(tensors.setdefault(EMBEDDING.name, copy), copy):
            raise UserError(f"config.json ties {LM_HEAD.name} to {EMBEDDING.name}, but the stored tensors differ")
    faults = list(tensor_faults(spec, {name: tensor.shape for name, tensor in tensors.items()}))
    faults += [f"a part of the tensor {name} is in no shard" for name, t in (tensors | head).items() if not t.is_whole]
    if len(faults) > _FAULTS_SHOWN:  # both ends, so that misnamed tensors show as missing and as unknown
        shown = [*faults[: _FAULTS_SHOWN // 2], "...", *faults[-_FAULTS_SHOWN // 2 :]]
        raise UserError(f"{len(faults)} problems:\n" + "\n".join(f"  - {fault}" for fault in shown))
    refuse(faults)
    return Model(config, spec), {weight.name: tensors[weight.name] for weight in spec.weights()} | head


def _split_experts(stored: dict[str, Tiled], spec: ModelSpec) -> dict[str, Tiled]:
    """Separate a layer's experts, which transformers 5 stacks in memory, and so in FSDP's shards."""
    if not spec.experts:
        return stored
    gate, up, down = (kind for kind in spec.kinds if kind.in_expert)
    router = next(kind for kind in spec.kinds if kind.shape[0] == "experts")
    tensors = dict(stored)
    for layer in range(spec.layers):
        block = f"model.layers.{layer}.mlp"
        if f"{block}.gate.weight" in tensors:
            tensors[router.name.format(layer=layer)] = tensors.pop(f"{block}.gate.weight")
        for name, kinds in (f"{block}.experts.gate_up_proj", (gate, up)), (f"{block}.experts.down_proj", (down,)):
            rows, columns = spec.shape(kinds[0])
            if name not in tensors:
                continue
            if (shape := tensors[name].shape) != (expected := (spec.experts, rows * len(kinds), columns)):
                raise UserError(f"the tensor {name} has the shape {shape}, but config.json implies {expected}")
            for expert, fused in enumerate(tensors.pop(name).unbind()):
                for place, kind in enumerate(kinds):
                    tensors[kind.name.format(layer=layer, expert=expert)] = fused.narrow(0, place * rows, rows)
    return tensors


def _equal(one: Tiled, other: Tiled) -> bool:
    if one == other or (one.shape, one.dtype) != (other.shape, other.dtype):
        return one == other
    return all(
        torch.equal(*(tensor.narrow(0, row, _COMPARED_ROWS).read().view(torch.uint8) for tensor in (one, other)))
        for row in range(0, one.shape[0], _COMPARED_ROWS)
    )
