"""The exact bytes of a model's weights, gradients, optimizer state and cache on one rank."""

import math
from collections import Counter
from typing import NamedTuple

from megaflow.config.schema import Config
from megaflow.config.schema.megatron import OptimizerOverrides
from megaflow.models.blocks import EMBEDDING
from megaflow.models.spec import ModelSpec
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.weights.adapter_export import trained_tensors
from megaflow.weights.layout import RolloutLayout, TrainLayout
from megaflow.weights.shards import megatron_vocab, sglang_experts, sglang_pieces

_HOST_BYTES_AN_ELEMENT = 16  # a weight, its gradient and two moments, in fp32


class Holdings(NamedTuple):
    """Bytes on a rank. The optimizer's are the mean over the ranks that divide its state."""

    parameters: int
    gradients: int
    optimizer: float


def item_size(config: Config) -> int:
    return 4 if config.model.dtype == "float32" else 2


def holdings(config: Config, role: FrozenModel, spec: ModelSpec, layout: TrainLayout) -> list[Holdings]:
    """Return what a rank of the role holds, by pipeline stage."""
    stages = []
    for counts, trained in zip(_elements_by_stage(spec, layout), _trained_by_stage(spec, layout), strict=True):
        elements = _on_a_rank(counts, layout) + (_on_a_rank(trained, layout) if spec.lora else 0)
        weights = elements * item_size(config) + counts["buffers"] * 4
        if isinstance(role, TrainedModel):
            gradients = _on_a_rank(trained, layout) * 4
            stages.append(Holdings(weights, gradients, _optimizer_bytes(config, role, layout, trained)[0]))
        else:
            stages.append(Holdings(weights, 0, 0))
    return stages


def optimizer_on_host(config: Config, role: TrainedModel, spec: ModelSpec, layout: TrainLayout) -> list[float]:
    """Return the bytes that a rank's optimizer always has on the host, by pipeline stage."""
    return [_optimizer_bytes(config, role, layout, counts)[1] for counts in _trained_by_stage(spec, layout)]


def _optimizer_bytes(
    config: Config, role: TrainedModel, layout: TrainLayout, counts: Counter[str]
) -> tuple[float, float]:
    """Return the bytes of a rank's optimizer on the device, and those on the host."""
    keys = role.keys(config)
    options = keys.optim.override_optimizer_config if config.trainer.device == "cuda" else OptimizerOverrides()
    saved_bytes = 2 * options.moment_types.count("bf16")
    dense = counts["dense"] // layout.tp
    elements: float = dense + counts["experts"]
    if keys.megatron.use_distributed_optimizer or options.share_on_host or saved_bytes:
        elements = dense / layout.copies + counts["experts"] / (layout.stage_size // layout.ep)
    on_host = elements * options.share_on_host
    return (elements - on_host) * (state_size(config) - saved_bytes), on_host * _HOST_BYTES_AN_ELEMENT


def _elements_by_stage(spec: ModelSpec, layout: TrainLayout) -> list[Counter[str]]:
    """Count a rank's experts and buffers, and the dense parameters of a TP group, as fused ones divide only as one."""
    if layout.stage_layers(spec.layers) is None:
        return []
    stage_of_layer = layout.stage_of_layer(spec.layers)
    last = layout.pp - 1
    stages: list[Counter[str]] = [Counter() for _ in range(layout.pp)]
    for kind, layers in spec.layers_of.items():
        rows = megatron_vocab(spec, layout.tp) if kind.split == "vocab" else spec.length(kind)
        whole = rows * spec.width(kind)
        if kind.in_expert:
            part, elements = "experts", whole * spec.experts // layout.ep
        elif kind.is_buffer:
            part, elements = "buffers", whole
        else:
            part, elements = "dense", whole if kind.split else whole * layout.tp
        if kind.in_layer:
            holders = [stage_of_layer[layer] for layer in layers]
        elif kind == EMBEDDING:
            holders = [0, last] if spec.tied and last else [0]
        else:
            holders = [last]
        for stage in holders:
            stages[stage][part] += elements
    return stages


def _trained_by_stage(spec: ModelSpec, layout: TrainLayout) -> list[Counter[str]]:
    """Count what is trained in the same way. Every TP rank holds the dense layers' adapters whole."""
    if spec.lora is None or layout.stage_layers(spec.layers) is None:
        return _elements_by_stage(spec, layout)
    stage_of_layer = [*layout.stage_of_layer(spec.layers), layout.pp - 1]
    stages: list[Counter[str]] = [Counter() for _ in range(layout.pp)]
    for _, shape, layer in trained_tensors(spec):
        if len(shape) == 3:
            stages[stage_of_layer[layer]]["experts"] += math.prod(shape) // layout.ep
        else:
            stages[stage_of_layer[layer]]["dense"] += math.prod(shape) * layout.tp
    return stages


def _on_a_rank(counts: Counter[str], layout: TrainLayout) -> int:
    return counts["dense"] // layout.tp + counts["experts"]


def trained_parameters(spec: ModelSpec) -> tuple[int, int]:
    """Return how many parameters a trained role updates: those outside the experts, and those within."""
    experts = _trained_by_stage(spec, TrainLayout())[0]["experts"]
    total = sum(math.prod(shape) for _, shape, _ in trained_tensors(spec)) if spec.lora else parameter_count(spec)
    return total - experts, experts


def state_size(config: Config) -> int:
    """Return a parameter's bytes in the optimizer: Adam's two moments, and in bf16 the fp32 master."""
    return 8 if item_size(config) == 4 else 12


def parameter_count(spec: ModelSpec) -> int:
    return sum(
        math.prod(spec.shape(kind)) * spec.copies(kind) * (spec.experts if kind.in_expert else 1)
        for kind in spec.kinds
        if not kind.is_buffer
    )


def expert_parameters(spec: ModelSpec) -> int:
    return _elements_by_stage(spec, TrainLayout())[0]["experts"]


def checkpoint_bytes(config: Config, spec: ModelSpec) -> int:
    """Return the size of one trained role's trained weights and optimizer state."""
    return sum(trained_parameters(spec)) * (item_size(config) + state_size(config))


def engine_weights(config: Config, spec: ModelSpec) -> int:
    layout = RolloutLayout.of(config.rollout, config.rollout.replica_size)
    return item_size(config) * sum(
        (piece.stop - piece.start)
        * spec.width(kind)
        * spec.copies(kind)
        * (len(sglang_experts(spec, layout, 0)) if kind.in_expert else 1)
        for kind in spec.kinds
        for piece in sglang_pieces(spec, kind, layout, 0)
    )


def cache_bytes_per_sequence(config: Config, spec: ModelSpec, tokens: float) -> float:
    """Return a sequence's cache on a rank. Layers with a window count in full, and recurrent ones by their states."""
    heads = max(spec.kv_heads // config.rollout.tensor_model_parallel_size, 1)
    elements = spec.latent.cached_size if spec.latent else 2 * heads * spec.head_size  # no rank divides a latent
    of_tokens = tokens * ((spec.layers - spec.recurrent_layers) * elements * item_size(config))
    if spec.delta is None:
        return of_tokens
    convolution = (spec.delta.taps - 1) * (2 * spec.delta.key_size + spec.delta.value_size) * item_size(config)
    states = spec.recurrent_layers * (convolution + 4 * spec.delta.state_size)
    return of_tokens + states / config.rollout.tensor_model_parallel_size
