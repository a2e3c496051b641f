"""Write LoRA's adapters as a folder that PEFT loads."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from megaflow.models.blocks import VALUE_HEAD
from megaflow.models.files import ADAPTER_CONFIG
from megaflow.models.hub import Model
from megaflow.models.lora import ADAPTER_WEIGHTS, as_stored, factor_shapes, peft_config, peft_keys
from megaflow.models.spec import ModelSpec
from megaflow.weights.export import write_companions, write_files
from megaflow.weights.layout import TrainLayout
from megaflow.weights.link import Link, wait


def trained_tensors(spec: ModelSpec) -> Iterator[tuple[str, tuple[int, ...], int]]:
    """Yield the name, the whole shape and the layer of all that a LoRA run trains. A value head is in the layer -1."""
    assert spec.lora is not None
    for target in spec.lora.targets:
        down, up = factor_shapes(spec, target)
        yield f"{target.name}.lora_A", down, target.layer
        yield f"{target.name}.lora_B", up, target.layer
    if spec.head == "value":
        yield VALUE_HEAD.name, spec.shape(VALUE_HEAD), -1


def gathered_adapters(
    spec: ModelSpec, layout: TrainLayout, rank: int, own: Mapping[str, Tensor], link: Link, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yield the whole tensors on the first rank, one at a time. The other ranks run through it too, and get none."""
    stage_of_layer = [*layout.stage_of_layer(spec.layers), layout.pp - 1]
    for name, shape, layer in trained_tensors(spec):
        first = stage_of_layer[layer] * layout.stage_size
        holders = range(first, first + (layout.ep if len(shape) == 3 else 1))
        if rank == 0:
            whole = torch.empty(shape, dtype=dtype, device=link.device)
            parts = dict(zip(holders, whole.chunk(len(holders)), strict=True))
            if 0 in parts:
                parts.pop(0).copy_(own[name].detach())
            wait(link.post([], list(parts.items())), link.device)
            yield name, whole
        elif rank in holders:
            wait(link.post([(0, own[name].detach())], []), link.device)


def write_adapter(folder: Path, model: Model, dtype: torch.dtype, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Fill a folder with the adapters, and with the tokenizer and chat template that they were trained with."""
    keys = peft_keys(model)
    outline = {
        keys[name]: as_stored(torch.empty(shape, dtype=dtype, device="meta"), name)
        for name, shape, _ in trained_tensors(model.spec)
    }
    parts = ((keys[name], None, as_stored(tensor.to(dtype), name)) for name, tensor in tensors)
    write_files({folder / ADAPTER_WEIGHTS: outline}, parts)
    write_companions(folder, model, dtype)
    (folder / "config.json").unlink()  # or transformers would look for a whole model here
    (folder / ADAPTER_CONFIG).write_text(json.dumps(peft_config(model), indent=2) + "\n")
