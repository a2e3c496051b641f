"""What a device holds in each phase of a step.

Weights, gradients and optimizer state are exact; the rest is estimated.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from megaflow.config.schema import Config
from megaflow.config.schema.megatron import OptimizerOverrides
from megaflow.engines.sglang.settings import requests_a_replica
from megaflow.models.blocks import EMBEDDING
from megaflow.models.parts import LayerSpec
from megaflow.models.spec import ModelSpec
from megaflow.preflight.placement import Placement
from megaflow.roles.specs import Engines, FrozenModel, JudgeEngines, RoleSpec, TrainedModel
from megaflow.weights.adapter_export import trained_tensors
from megaflow.weights.layout import RolloutLayout, TrainLayout
from megaflow.weights.shards import megatron_vocab, sglang_experts, sglang_pieces

GIB = 2**30
_PROCESS_BYTES = 3 * GIB // 2  # a CUDA context with its communicators
_RESTING_ENGINE_BYTES = 3 * GIB // 2  # besides: the graphs and workspaces that SGLang does not release
# What SGLang itself sets aside for activations and CUDA graphs, which grows with the card.
_ENGINE_WORK_SHARE = 0.15
_MOST_ENGINE_WORK_BYTES = 13 * GIB
# Its graphs keep fp32 logits for each request. Under TP they also keep a rank's part, and two copies from gathering.
_LOGITS_COPIES_UNDER_TP = 3.25
_HOST_BYTES_AN_ELEMENT = 16  # a weight, its gradient and two moments, in fp32
_FEW_SEQUENCES = 8
_DELTA_CHUNK_TOKENS = 64
_HEAD_CHUNK_TOKENS = 1024
_DISTRIBUTION_CHUNK_TOKENS = 512
_GPU_TRAINING_HEAD_CHUNK_TOKENS = 4096


class Holdings(NamedTuple):
    """Bytes on a rank. The optimizer's are the mean over the ranks that divide its state."""

    parameters: int
    gradients: int
    optimizer: float


class Phase(NamedTuple):
    pool: str
    role: str
    name: str
    exact: float
    estimated: float

    @property
    def total(self) -> float:
        return self.exact + self.estimated


def item_size(config: Config) -> int:
    return 4 if config.model.dtype == "float32" else 2


def holdings(config: Config, role: FrozenModel, spec: ModelSpec, world: int) -> list[Holdings]:
    """Return what a rank of the role holds, by pipeline stage."""
    size = item_size(config)
    layout = TrainLayout.of(role.megatron(config), world)
    stages = []
    for counts, trained in zip(_elements_by_stage(spec, layout), _trained_by_stage(spec, layout), strict=True):
        elements = _on_a_rank(counts, layout) + (_on_a_rank(trained, layout) if spec.lora else 0)
        weights = elements * size + counts["buffers"] * 4
        if isinstance(role, TrainedModel):
            gradients = _on_a_rank(trained, layout) * 4
            stages.append(Holdings(weights, gradients, _optimizer_bytes(config, role, layout, trained)[0]))
        else:
            stages.append(Holdings(weights, 0, 0))
    return stages


def optimizer_on_host(config: Config, role: TrainedModel, spec: ModelSpec, world: int) -> list[float]:
    """Return the bytes that a rank's optimizer always has on the host, by pipeline stage."""
    layout = TrainLayout.of(role.megatron(config), world)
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
    """Bytes of a parameter in the optimizer: Adam's two moments, and in bf16 the fp32 master."""
    return 8 if item_size(config) == 4 else 12


def parameter_count(spec: ModelSpec) -> int:
    return sum(
        math.prod(spec.shape(kind)) * spec.copies(kind) * (spec.experts if kind.in_expert else 1)
        for kind in spec.kinds
        if not kind.is_buffer
    )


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


def cache_bytes_per_token(config: Config, spec: ModelSpec) -> int:
    """Return what a token takes on a rank. Layers with a window count in full, and recurrent ones not at all."""
    heads = max(spec.kv_heads // config.rollout.tensor_model_parallel_size, 1)
    elements = spec.latent.cached_size if spec.latent else 2 * heads * spec.head_size  # no rank divides a latent
    return (spec.layers - spec.recurrent_layers) * elements * item_size(config)


def cache_bytes_per_sequence(config: Config, spec: ModelSpec, tokens: int) -> float:
    """Return what a sequence takes on a rank, with the states of its recurrent layers."""
    of_tokens = tokens * cache_bytes_per_token(config, spec)
    if spec.delta is None:
        return of_tokens
    convolution = (spec.delta.taps - 1) * (2 * spec.delta.key_size + spec.delta.value_size) * item_size(config)
    states = spec.recurrent_layers * (convolution + 4 * spec.delta.state_size)
    return of_tokens + states / config.rollout.tensor_model_parallel_size


class Budget(NamedTuple):
    """All that the phases depend on. `card` is a GPU's memory, and None on a CPU."""

    config: Config
    roles: Mapping[str, RoleSpec]
    placement: Placement
    specs: Mapping[str, ModelSpec]
    longest: int
    card: float | None

    def phases(self, only: str | None = None) -> Iterator[Phase]:
        """List a step's phases, each with what the other roles on its pool leave there."""
        pool_of = self.placement.pool_of_role
        config = self.config
        for name, role in self.roles.items():
            if only not in (None, name) or not isinstance(role, FrozenModel | Engines | JudgeEngines):
                continue
            if isinstance(role, FrozenModel):
                yield self._phase(
                    name, [name], "update" if isinstance(role, TrainedModel) else "forward", *self._at_work(role)
                )
                continue
            engines = self.of_engines(name)
            weights = engine_weights(engines.config, self.specs[name])
            work = min(_ENGINE_WORK_SHARE * (self.card or 0), _MOST_ENGINE_WORK_BYTES)
            yield self._phase(name, [name], "generate", weights, engines.cache() + work)
            if isinstance(role, JudgeEngines):
                continue
            buckets = min(2 * config.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20, 4 * weights)
            if only is None and pool_of[name] == pool_of["actor"] and config.rollout.free_cache_engine:
                actor = self._resting("actor", with_weights=True)
                yield self._phase(name, [name, "actor"], "weight sync", weights + actor, buckets)

    def of_engines(self, name: str) -> "Budget":
        """Return the budget in which a role of SGLang's is the rollout, so that one set of sums serves a judge too."""
        if not isinstance(self.roles[name], JudgeEngines):
            return self
        config = self.config
        spec = self.specs[name]
        return self._replace(
            config=replace(config, rollout=replace(config.judge.as_rollout(), n=config.rollout.n)),
            placement=Placement(self.placement.pools, {"rollout": self.placement.pool_of_role[name]}),
            specs={"rollout": spec},
            longest=min(config.judge.max_model_len, spec.max_length),
        )

    def cache(self) -> float:
        """SGLang's, on a rank. It is never less than one sequence, without which nothing runs."""
        config = self.config
        spec = self.specs["rollout"]
        sequence = cache_bytes_per_sequence(config, spec, self.longest)
        if self.card is None:
            return max(min(sequence * config.data.train_batch_size * config.rollout.n, 2 * GIB), sequence)
        return max(config.rollout.gpu_memory_utilization * self.card - engine_weights(config, spec), sequence)

    def cached_sequences(self) -> float:
        """Return how many of the longest sequences a replica's cache holds."""
        sequence = cache_bytes_per_sequence(self.config, self.specs["rollout"], self.longest)
        return self.config.rollout.data_parallel_size * self.cache() / sequence

    def has_small_cache(self) -> bool:
        replicas = self.placement.size("rollout") // self.config.rollout.replica_size
        requests = self.rows(self.config.prompts_in_flight) / replicas
        return self.card is not None and self.cached_sequences() < min(_FEW_SEQUENCES, requests)

    def rows(self, prompts: int) -> int:
        """Return the most rows that so many prompts or examples make. An example may be a pair."""
        return prompts * (self.config.rollout.n if "rollout" in self.roles else 2)

    def fits(self, phase: Phase) -> bool:
        if self.card is None or phase.name != "generate":
            return phase.total <= (self.card or math.inf)
        engines = self.of_engines(phase.role)
        needed = engine_weights(engines.config, self.specs[phase.role]) + engines.cache()
        return phase.total <= self.card and needed <= engines.config.rollout.gpu_memory_utilization * self.card + 1

    def _phase(self, role: str, working: list[str], name: str, exact: float, estimated: float) -> Phase:
        pool = self.placement.pool_of_role[role]
        residents = [other for other, its in self.placement.pool_of_role.items() if its == pool]
        exact += sum(self._resting(other) for other in residents if other not in working)
        for other in (other for other in residents if isinstance(self.roles[other], Engines | JudgeEngines)):
            engines = self.of_engines(other)
            if other not in working and not engines.config.rollout.free_cache_engine:
                estimated += engines.cache()
            if (other, "generate") != (role, name) and self.card:
                estimated += _RESTING_ENGINE_BYTES + engines._logits_in_graphs()
        return Phase(pool, role, name, exact, estimated + _PROCESS_BYTES * len(residents) * bool(self.card))

    def _logits_in_graphs(self) -> float:
        rollout = self.config.rollout
        tp = rollout.tensor_model_parallel_size
        groups = max(self.placement.size("rollout") // tp, 1)  # replicas, or their groups under DP attention
        requests = requests_a_replica(rollout, self.rows(self.config.prompts_in_flight), groups)
        return requests * self.specs["rollout"].vocab * 4 * (_LOGITS_COPIES_UNDER_TP if tp > 1 else 1)

    def _resting(self, name: str, with_weights: bool = False) -> float:
        role = self.roles[name]
        config = self.config
        if isinstance(role, Engines | JudgeEngines):
            config = self.of_engines(name).config
            return 0 if config.rollout.free_cache_engine else engine_weights(config, self.specs[name])
        if not isinstance(role, FrozenModel):
            return 0
        keys = vars(role.megatron(config))
        stays = (
            with_weights or not keys["param_offload"],
            not keys.get("grad_offload"),
            not keys.get("optimizer_offload"),
        )
        if all(keys.get(f"{part}_offload", True) for part in ("param", "grad", "optimizer")) and not with_weights:
            return 0
        stages = holdings(config, role, self.specs[name], self.placement.size(name))
        own = max((sum(size for size, stay in zip(held, stays, strict=True) if stay) for held in stages), default=0)
        return own + self._teachers_heads(role) * stays[0]

    def _at_work(self, role: FrozenModel) -> tuple[float, float]:
        """Return a working role's bytes on the stage that needs the most."""
        config = self.config
        spec = self.specs[role.name]
        world = self.placement.size(role.name)
        megatron = role.megatron(config)
        size = item_size(config)
        layout = TrainLayout.of(megatron, world)
        is_trained = isinstance(role, TrainedModel)
        rows = self.rows(config.data.train_batch_size)
        tokens = min(role.max_tokens(config), math.ceil(rows / layout.dp) * self.longest / layout.cp)
        share = spec.hidden / (layout.tp if megatron.sequence_parallel else 1)
        between = share * tokens * size
        kept = [_kept_per_token(spec, layer, layout, share) * tokens * size for layer in spec.layer_specs]
        recomputes = megatron.override_transformer_config.recompute_granularity == "full"
        vocab = megatron_vocab(spec, layout.tp) // layout.tp * (spec.head == "language")
        trains_on_gpu = is_trained and config.trainer.device == "cuda"
        chunk = min(tokens, _GPU_TRAINING_HEAD_CHUNK_TOKENS if trains_on_gpu else _HEAD_CHUNK_TOKENS)
        head = vocab * chunk * 4  # its logits are in fp32
        trains_weights = is_trained and spec.lora is None
        if is_trained:  # their gradient, and the zeros that stand for the weight's
            head += vocab * (chunk + spec.hidden * trains_weights) * size
        teachers_heads = self._teachers_heads(role)
        loss = config.distillation.distillation_loss
        if config.distillation.enabled and role.name == "actor" and not loss.reads_only_sampled_token:
            head += 3 * vocab * min(tokens, _DISTRIBUTION_CHUNK_TOKENS) * 4  # two distributions, and a temporary
            head += tokens * teachers_heads / vocab  # the teachers' hidden states
        # The gradient of one layer's experts, before it is added to the fp32 one.
        experts = 3 * spec.hidden * spec.expert_ffn * spec.experts // layout.ep * size * trains_weights
        needs = []
        stages = zip(holdings(config, role, spec, world), layout.stage_layers(spec.layers) or (), strict=True)
        for stage, (held, layers) in enumerate(stages):
            in_flight = (layout.pp - stage) * layers * is_trained  # micro-batches wait for their backward pass
            activations = max(kept) + experts + in_flight * (between if recomputes else sum(kept) / len(kept))
            is_last = stage == layout.pp - 1
            needs.append((sum(held) + teachers_heads * is_last, activations + head * is_last))
        return max(needs, key=sum)

    def _teachers_heads(self, role: FrozenModel) -> int:
        """Return the bytes of the teachers' output weights, which the actor's last stage holds for the exact KL."""
        keys = self.config.distillation
        if role.name != "actor" or not keys.distillation_loss.is_exact:
            return 0
        tp = role.megatron(self.config).tensor_model_parallel_size
        widths = sum(self.specs[name].hidden for name in keys.teacher_names)
        return megatron_vocab(self.specs["actor"], tp) // tp * widths * item_size(self.config)


def _kept_per_token(spec: ModelSpec, layer: LayerSpec, layout: TrainLayout, hidden_share: float) -> float:
    """Estimate the elements that a layer keeps for its backward pass. One in fp32 counts as two."""
    if spec.delta and layer.mixer == "delta":
        convolved = 2 * spec.delta.key_size + spec.delta.value_size
        # The backward pass holds a state for each chunk, and its gradient.
        mixer = 7 * convolved + 8 * spec.delta.value_size + 2 * spec.delta.state_size / _DELTA_CHUNK_TOKENS
    else:
        key_value_size = max(spec.key_value_size, spec.head_size * layout.tp * layout.cp)  # few heads are repeated
        mixer = 4 * spec.query_size + 6 * key_value_size
    mlp = 3 * spec.ffn
    if layer.has_experts:
        mlp = spec.experts_per_token * (3 * spec.expert_ffn + spec.hidden) + 3 * spec.shared_ffn
    return (8 if spec.has_output_norms else 6) * hidden_share + (mixer + mlp) / layout.tp


def memory_findings(budget: Budget) -> tuple[list[str], list[str]]:
    """Faults, where the exact bytes alone are over the card, and warnings, where the estimates take them over."""
    faults = list[str]()
    warnings = list[str]()
    for phase in (phase for phase in budget.phases() if not budget.fits(phase)):
        assert budget.card
        is_certain = phase.exact > budget.card
        needed = (
            f"{phase.exact / GIB:.1f} GiB before any activations"
            if is_certain
            else f"about {phase.total / GIB:.0f} GiB"
        )
        line = f"{phase.role}'s {phase.name} needs {needed} on each {budget.card / GIB:.0f} GiB card"
        if phase.total <= budget.card:
            line = (
                f"{phase.role}.gpu_memory_utilization leaves SGLang too little for its weights and one sequence's cache"
            )
        (faults if is_certain else warnings).append(f"{line}; megaflow plan lists layouts that fit")
    if "rollout" in budget.roles and not faults and budget.has_small_cache():
        warnings.append(
            f"a replica's cache holds only {int(budget.cached_sequences())} whole sequence(s) of {budget.longest:,} "
            "tokens, so long responses will wait or be computed again; raise rollout.gpu_memory_utilization, or give "
            "a replica more devices"
        )
    return faults, warnings
