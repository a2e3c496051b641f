"""Between a Megatron checkpoint's keys and Hugging Face's tensors, by the weight map.

A checkpoint holds each parameter as one rank would with no parallelism, stacked over layers if they are alike, and
then over experts.
"""

import re
from collections.abc import Iterator

import torch

from megaflow.errors import UserError
from megaflow.models.architecture import Kind
from megaflow.models.blocks import LM_HEAD
from megaflow.models.files import Shape, Tiled, put
from megaflow.models.spec import ModelSpec, Weight
from megaflow.offline.convert.torch_dist import Chunk
from megaflow.weights.shards import megatron_pieces, megatron_vocab
from megaflow.weights.transformer_engine_names import plain_name, with_fused_norms

_STACKS = {r"^decoder\.layers\.(?!\d)": "decoder.layers.{}.", r"experts\.experts\.(?!\d)": "experts.local_experts.{}."}


def from_megatron(stored: dict[str, Tiled], spec: ModelSpec) -> dict[str, Tiled]:
    """Rename and split Megatron's tensors. What the map does not know keeps its name, for the check to report."""
    parameters = dict(item for key, tensor in stored.items() for item in _unstack(key, tensor))
    pieces = {kind: megatron_pieces(spec, kind, 1, 0) for kind in spec.kinds}
    tensors = {}
    unknown = dict(parameters)
    for weight in spec.weights():
        kind = weight.kind
        name = weight.kind.megatron.format(layer=weight.layer, expert=weight.expert)
        if (parameter := parameters.get(name)) is None:
            continue
        unknown.pop(name, None)
        if kind.split == "vocab" and parameter.shape > spec.shape(kind):  # padded to suit the writer's layout
            parameter = parameter.narrow(0, 0, spec.vocab)
        if parameter.shape != (expected := _fused_shape(spec, kind)):
            raise UserError(f"the tensor {name} has the shape {parameter.shape}, but config.json implies {expected}")
        origin = (0,) * len(expected)
        tensors[weight.name] = Tiled.of(
            spec.shape(kind),
            [(put(origin, kind.axis, a), parameter.narrow(kind.axis, at, b - a)) for a, b, at in pieces[kind]],
        )
    if spec.tied and LM_HEAD.megatron in unknown:  # for the check that the two really are one
        tensors[LM_HEAD.name] = unknown.pop(LM_HEAD.megatron).narrow(0, 0, spec.vocab)
    return tensors | unknown


def to_megatron(weights: dict[Weight, Tiled], spec: ModelSpec, dtype: torch.dtype | None) -> Iterator[Chunk]:
    """Yield a Megatron checkpoint's chunks.

    Each piece is a chunk of its own, so that nothing has to be fused in memory.
    """
    stacks_layers = spec.has_like_layers
    for weight, tensor in weights.items():
        kind = weight.kind
        stacks = [(weight.layer if stacks_layers else None, spec.layers), (weight.expert, spec.experts)]
        index = tuple(number for number, _ in stacks if number is not None)
        stack = tuple(count for number, count in stacks if number is not None)
        key = _key(kind, "" if stacks_layers else f"{weight.layer}.")
        own_dtype = tensor.dtype if dtype is None or kind.is_buffer else dtype
        shape = _fused_shape(spec, kind)
        parts = [(at, tensor.narrow(kind.axis, a, b - a)) for a, b, at in megatron_pieces(spec, kind, 1, 0)]
        if kind.split == "vocab":
            shape = put(shape, 0, megatron_vocab(spec, 1))
            parts = [(0, tensor._replace(shape=shape))]
        for at, part in parts:
            yield Chunk(key, stack + shape, index + put((0,) * len(shape), kind.axis, at), weight.name, part, own_dtype)


def _fused_shape(spec: ModelSpec, kind: Kind) -> Shape:
    length = sum(spec.length(other) for other in spec.kinds if other.megatron == kind.megatron)
    return put(spec.shape(kind), kind.axis, length)


def _key(kind: Kind, layer: str) -> str:
    return with_fused_norms(kind.megatron.replace("{layer}.", layer).replace("local_experts.{expert}", "experts"))


def _unstack(key: str, tensor: Tiled) -> Iterator[tuple[str, Tiled]]:
    for pattern, numbered in _STACKS.items():
        if re.search(pattern, key) and tensor.shape:
            for number, row in enumerate(tensor.unbind()):
                yield from _unstack(re.sub(pattern, numbered.format(number), key), row)
            return
    yield plain_name(key), tensor
