"""Megatron's parameters on this rank, as slices of Hugging Face tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megaflow.engines.megatron.experts import GroupedExperts, single_name
from megaflow.models.blocks import EMBEDDING, LM_HEAD
from megaflow.models.spec import ModelSpec, Weight
from megaflow.weights.shards import megatron_pieces
from megaflow.weights.slices import Slices
from megaflow.weights.transformer_engine_names import plain_name


def parse_name(name: str) -> tuple[str, int | None, int | None]:
    """Return a parameter's name as the weight map spells it, with its layer and expert as counted on this rank."""
    name = plain_name(name)
    layer, expert, *_ = [int(index) for index in re.findall(r"\.(\d+)\.", name)] + [None, None]
    return re.sub(r"\.\d+\.", ".{expert}.", re.sub(r"\.\d+\.", ".{layer}.", name, count=1)), layer, expert


def slices_of(chunks: Iterable[GPTModel], spec: ModelSpec, of: Callable[[Tensor], Tensor] = Tensor.detach) -> Slices:
    """`of` picks what to address for each parameter: the parameter itself, or another tensor of its shape.

    Buffers come only with the parameters themselves.
    """
    kinds = defaultdict(list)
    for kind in spec.kinds:
        kinds[kind.megatron].append(kind)
    if spec.tied:  # the last stage has its own copy
        kinds[LM_HEAD.megatron] = [EMBEDDING]
    tp = parallel_state.get_tensor_model_parallel_group()
    ep = parallel_state.get_expert_model_parallel_group()
    pieces = {kind: megatron_pieces(spec, kind, tp.size(), tp.rank()) for kind in spec.kinds}

    slices = Slices()
    for chunk in chunks:
        for name, tensor in _named_tensors(chunk, of):
            template, layer, expert = parse_name(name)
            if template not in kinds:
                raise LookupError(f"the weight map has no line for Megatron's parameter {name}")
            layer = None if layer is None else chunk.decoder.layers[layer].layer_number - 1
            expert = None if expert is None else ep.rank() * spec.experts // ep.size() + expert
            for kind in kinds[template]:
                slices.add(Weight(kind, layer, expert), tensor, pieces[kind])
    return slices


def _named_tensors(chunk: GPTModel, of: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its name. A stack of experts appears as one matrix for each of them."""
    for name, parameter in chunk.named_parameters():
        if name.startswith("adapters."):
            continue
        block, _, last = name.rpartition(".")
        module = chunk.get_submodule(block)
        if isinstance(module, GroupedExperts):
            for expert, matrix in enumerate(module.by_expert(of(parameter))):
                yield f"{block}.local_experts.{expert}.{single_name(last)}", matrix
        else:
            yield name, of(parameter)
    if of is Tensor.detach:
        yield from mapped_buffers(chunk).items()


def mapped_buffers(chunk: GPTModel) -> dict[str, Tensor]:
    """Return the buffers that are part of the model's weights, by their names. They are never trained."""
    return {name: buffer for name, buffer in chunk.named_buffers() if name.endswith(".expert_bias")}
