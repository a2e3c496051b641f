"""What a device holds in each phase of a step.

Weights, gradients and optimizer state are exact; the rest is estimated.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from megaflow.config.schema import Config
from megaflow.config.schema.megatron import MegatronConfig
from megaflow.engines.sglang.settings import requests_a_replica
from megaflow.models.blocks import EMBEDDING
from megaflow.models.spec import ModelSpec
from megaflow.preflight.placement import Placement
from megaflow.roles.specs import Engines, FrozenModel, RoleSpec, TrainedModel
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
_HEAD_CHUNK_TOKENS = 1024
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
    megatron = role.megatron(config)
    size = item_size(config)
    layout = TrainLayout.of(megatron, world)
    counts: Counter[str] = Counter()
    for kind in spec.kinds:
        rows = megatron_vocab(spec, layout.tp) if kind.split == "vocab" else spec.length(kind)
        whole = rows * spec.width(kind)
        if kind.in_expert:
            counts["experts"] += whole * spec.experts // layout.ep
        else:  # over the TP ranks together, since fused tensors divide only as one
            part = "layer" if kind.in_layer else "first" if kind == EMBEDDING else "last"
            counts[part] += whole if kind.split else whole * layout.tp
    if spec.tied and layout.pp > 1:
        counts["last"] += counts["first"]

    stages = []
    for stage, layers in enumerate(layout.stage_layers(spec.layers) or ()):
        ends = counts["first"] if stage == 0 else 0
        if stage == layout.pp - 1:
            ends += counts["last"]
        dense = (layers * counts["layer"] + ends) // layout.tp
        experts = layers * counts["experts"]
        state: float = dense + experts
        if getattr(megatron, "use_distributed_optimizer", False):
            state = dense / layout.dp + experts / (layout.stage_size // layout.ep)
        trained = isinstance(role, TrainedModel)
        stages.append(
            Holdings((dense + experts) * size, (dense + experts) * 4 * trained, state * state_size(config) * trained)
        )
    return stages


def state_size(config: Config) -> int:
    """Bytes of a parameter in the optimizer: Adam's two moments, and in bf16 the fp32 master."""
    return 8 if item_size(config) == 4 else 12


def parameter_count(spec: ModelSpec) -> int:
    return sum(math.prod(spec.shape(weight.kind)) for weight in spec.weights())


def checkpoint_bytes(config: Config, spec: ModelSpec) -> int:
    """Return the size of one trained role's weights and optimizer state."""
    return parameter_count(spec) * (item_size(config) + state_size(config))


def engine_weights(config: Config, spec: ModelSpec) -> int:
    layout = RolloutLayout(tp=config.rollout.tensor_model_parallel_size, ep=config.rollout.expert_parallel_size)
    copies = {kind: spec.layers if kind.in_layer else 1 for kind in spec.kinds}
    return item_size(config) * sum(
        (piece.stop - piece.start)
        * spec.width(kind)
        * count
        * (len(sglang_experts(spec, layout, 0)) if kind.in_expert else 1)
        for kind, count in copies.items()
        for piece in sglang_pieces(spec, kind, layout, 0)
    )


def cache_bytes_per_token(config: Config, spec: ModelSpec) -> int:
    heads = max(spec.kv_heads // config.rollout.tensor_model_parallel_size, 1)
    return 2 * spec.layers * heads * spec.head_size * item_size(config)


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
            if only not in (None, name) or not isinstance(role, FrozenModel | Engines):
                continue
            if isinstance(role, FrozenModel):
                yield self._phase(
                    name, [name], "update" if isinstance(role, TrainedModel) else "forward", *self._at_work(role)
                )
                continue
            weights = engine_weights(config, self.specs[name])
            work = min(_ENGINE_WORK_SHARE * (self.card or 0), _MOST_ENGINE_WORK_BYTES)
            yield self._phase(name, [name], "generate", weights, self.cache() + work)
            buckets = min(2 * config.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20, 4 * weights)
            if only is None and pool_of[name] == pool_of["actor"] and config.rollout.free_cache_engine:
                actor = self._resting("actor", with_weights=True)
                yield self._phase(name, [name, "actor"], "weight sync", weights + actor, buckets)

    def cache(self) -> float:
        """SGLang's, on a rank. It is never less than one sequence, without which nothing runs."""
        config = self.config
        spec = self.specs["rollout"]
        sequence = cache_bytes_per_token(config, spec) * self.longest
        if self.card is None:
            return max(min(sequence * config.data.train_batch_size * config.rollout.n, 2 * GIB), sequence)
        return max(config.rollout.gpu_memory_utilization * self.card - engine_weights(config, spec), sequence)

    def rows(self, prompts: int) -> int:
        """Return the most rows that so many prompts or examples make. An example may be a pair."""
        return prompts * (self.config.rollout.n if "rollout" in self.roles else 2)

    def fits(self, phase: Phase) -> bool:
        if self.card is None or phase.name != "generate":
            return phase.total <= (self.card or math.inf)
        share = self.config.rollout.gpu_memory_utilization * self.card
        return (
            phase.total <= self.card and engine_weights(self.config, self.specs["rollout"]) + self.cache() <= share + 1
        )

    def _phase(self, role: str, working: list[str], name: str, exact: float, estimated: float) -> Phase:
        pool = self.placement.pool_of_role[role]
        residents = [other for other, its in self.placement.pool_of_role.items() if its == pool]
        exact += sum(self._resting(other) for other in residents if other not in working)
        if "rollout" in residents and "rollout" not in working and not self.config.rollout.free_cache_engine:
            estimated += self.cache()
        if "rollout" in residents and name != "generate" and self.card:
            estimated += _RESTING_ENGINE_BYTES + self._logits_in_graphs()
        return Phase(pool, role, name, exact, estimated + _PROCESS_BYTES * len(residents) * bool(self.card))

    def _logits_in_graphs(self) -> float:
        rollout = self.config.rollout
        tp = rollout.tensor_model_parallel_size
        replicas = max(self.placement.size("rollout") // tp, 1)
        requests = requests_a_replica(rollout, self.rows(self.config.prompts_in_flight), replicas)
        return requests * self.specs["rollout"].vocab * 4 * (_LOGITS_COPIES_UNDER_TP if tp > 1 else 1)

    def _resting(self, name: str, with_weights: bool = False) -> float:
        role = self.roles[name]
        config = self.config
        if isinstance(role, Engines):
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
        return max((sum(size for size, stay in zip(held, stays, strict=True) if stay) for held in stages), default=0)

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
        tokens = min(role.max_tokens(config), math.ceil(rows / layout.dp) * self.longest)
        layer, between = (elements * tokens * size for elements in _kept_per_token(spec, layout, megatron))
        recomputes = megatron.override_transformer_config.recompute_granularity == "full"
        vocab = megatron_vocab(spec, layout.tp) // layout.tp * (spec.head == "language")
        trains_on_gpu = is_trained and config.trainer.device == "cuda"
        chunk = min(tokens, _GPU_TRAINING_HEAD_CHUNK_TOKENS if trains_on_gpu else _HEAD_CHUNK_TOKENS)
        head = vocab * chunk * 4  # its logits are in fp32
        if is_trained:  # their gradient, and the zeros that stand for the weight's
            head += vocab * (chunk + spec.hidden) * size
        # The gradient of one layer's experts, before it is added to the fp32 one.
        experts = 3 * spec.hidden * spec.ffn * spec.experts // layout.ep * size * is_trained
        needs = []
        stages = zip(holdings(config, role, spec, world), layout.stage_layers(spec.layers) or (), strict=True)
        for stage, (held, layers) in enumerate(stages):
            in_flight = (layout.pp - stage) * layers * is_trained  # micro-batches wait for their backward pass
            activations = layer + experts + in_flight * (between if recomputes else layer)
            needs.append((sum(held), activations + head * (stage == layout.pp - 1)))
        return max(needs, key=sum)


def _kept_per_token(spec: ModelSpec, layout: TrainLayout, megatron: MegatronConfig) -> tuple[float, float]:
    """Elements that a layer keeps for its backward pass, and those of its input alone."""
    between = spec.hidden / (layout.tp if megatron.sequence_parallel else 1)
    mlp = spec.experts_per_token * (3 * spec.ffn + spec.hidden) if spec.experts else 3 * spec.ffn
    return 6 * between + (4 * spec.query_size + 6 * spec.key_value_size + mlp) / layout.tp, between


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
            line = "rollout.gpu_memory_utilization leaves SGLang too little for its weights and one sequence's cache"
        (faults if is_certain else warnings).append(f"{line}; megaflow plan lists layouts that fit")
    return faults, warnings
