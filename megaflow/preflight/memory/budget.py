"""What a device holds in each phase of a step.

Weights, gradients and optimizer state are exact; the rest is estimated.
"""

import importlib.util
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.models.architecture import LayerSpec
from megaflow.models.spec import ModelSpec
from megaflow.preflight.memory.holdings import Holdings, cache_bytes_per_sequence, engine_weights, holdings, item_size
from megaflow.preflight.placement import Placement
from megaflow.roles.specs import Engines, FrozenModel, JudgeEngines, RoleSpec, TrainedModel
from megaflow.sampling.settings import engine_work_bytes, requests_a_replica
from megaflow.weights.layout import TrainLayout
from megaflow.weights.shards import megatron_vocab

GIB = 2**30
USABLE_SHARE = 0.85  # of a card while a Megatron role works, since the estimates may be short
_USABLE_SHARE_OF_ENGINES = 0.95  # SGLang's memory is mostly of a size that is set
_PROCESS_BYTES = 3 * GIB // 2  # a CUDA context with its communicators
_RESTING_ENGINE_BYTES = 3 * GIB // 2  # besides: the graphs and workspaces that SGLang does not release
# Its graphs keep fp32 logits for each request. Under TP they also keep a rank's part, and two copies from gathering.
_LOGITS_COPIES_UNDER_TP = 3.25
_LOGITS_COPIES_IN_SAMPLING = 3  # under top-k or top-p, with the probabilities and their logarithms
_PREFILL_CHUNK_TOKENS = 8192  # SGLang's, on a card of 80 GB
_KEPT_BY_ACTIVATION = {"gelu": 4, "clamped": 8}  # in widths of the MLP. These are not fused, as SwiGLU is
_FULLEST_EXPERTS = 1.25  # a guess at the tokens that one rank's experts get, over an even share
_FEW_SEQUENCES = 8
_DELTA_CHUNK_TOKENS = 64
_HEAD_CHUNK_TOKENS = 1024
_DISTRIBUTION_CHUNK_TOKENS = 512
_GPU_TRAINING_HEAD_CHUNK_TOKENS = 4096


class Phase(NamedTuple):
    pool: str
    role: str
    name: str
    exact: float
    estimated: float

    @property
    def total(self) -> float:
        return self.exact + self.estimated


class Budget(NamedTuple):
    """A run's config, roles and models, from which it estimates memory. `card` is a GPU's bytes, or None on a CPU."""

    config: Config
    roles: Mapping[str, RoleSpec]
    placement: Placement
    specs: Mapping[str, ModelSpec]
    longest: int
    card: float | None
    open_keys: Mapping[str, Any] = {}  # those that the plan chooses, with the values that they have until then
    whole: int = 0  # the most tokens that have to be in one micro-batch

    @property
    def models(self) -> list[FrozenModel]:
        """Return the Megatron roles, frozen and trained."""
        return [role for role in self.roles.values() if isinstance(role, FrozenModel)]

    @property
    def trained(self) -> list[TrainedModel]:
        return [role for role in self.models if isinstance(role, TrainedModel)]

    @property
    def has_responses(self) -> bool:
        """Say whether the rows are responses, sampled now or saved earlier, and not examples."""
        return "rollout" in self.roles or bool(self.config.trainer.rollouts_from)

    def with_values(self, values: Mapping[str, Any]) -> "Budget":
        return self._replace(config=with_values(self.config, values))

    def layout(self, role: FrozenModel) -> TrainLayout:
        return TrainLayout.of(role.megatron(self.config), self.placement.size(role.name))

    def holdings(self, role: FrozenModel) -> list[Holdings]:
        """Return what a rank of the role holds, by pipeline stage."""
        return holdings(self.config, role, self.specs[role.name], self.layout(role))

    def phases(self, only: str | None = None) -> Iterator[Phase]:
        """List a step's phases, each with what the other roles on its pool leave there."""
        pool_of = self.placement.pool_of_role
        config = self.config
        for name, role in self.roles.items():
            if only not in (None, name) or not isinstance(role, FrozenModel | Engines | JudgeEngines):
                continue
            if isinstance(role, FrozenModel):
                kind = "update" if isinstance(role, TrainedModel) else "forward"
                yield self._phase(name, [name], kind, *self._at_work(role))
                continue
            engines = self.of_engines(name)
            weights = engine_weights(engines.config, self.specs[name])
            work = engine_work_bytes(self.card or 0)
            replicas = engines.config.rollout.replicas_per_device
            if replicas > 1 and self.card:
                work = max(work, replicas * engines._replica_at_work())
            yield self._phase(name, [name], "generate", replicas * weights, replicas * engines.cache() + work)
            if isinstance(role, JudgeEngines):
                continue
            buckets = min(2 * config.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20, 4 * weights)
            if only is None and config.rollout.free_cache_engine and pool_of[name] == pool_of["actor"]:
                actor = self._resting("actor", with_weights=True)
                yield self._phase(name, [name, "actor"], "weight sync", replicas * weights + actor, buckets)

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
        """Return the bytes of one replica's cache on a rank. It holds at least one sequence, or nothing would run."""
        config = self.config
        spec = self.specs["rollout"]
        sequence = cache_bytes_per_sequence(config, spec, self.longest)
        replicas = config.rollout.replicas_per_device
        if self.card is None:
            return max(min(sequence * config.data.train_batch_size * config.rollout.n, 2 * GIB / replicas), sequence)
        share = config.rollout.gpu_memory_utilization * self.card / replicas
        return max(share - engine_weights(config, spec), sequence)

    def cached_sequences(self) -> float:
        """Return how many of the longest sequences a replica's cache holds."""
        sequence = cache_bytes_per_sequence(self.config, self.specs["rollout"], self.longest)
        return self.config.rollout.data_parallel_size * self.cache() / sequence

    def has_small_cache(self) -> bool:
        replicas = self.config.rollout.replicas_on(self.placement.size("rollout"))
        requests = self.rows(self.config.prompts_in_flight) / replicas
        return self.card is not None and self.cached_sequences() < min(_FEW_SEQUENCES, requests)

    def rows(self, prompts: int) -> int:
        """Return the most rows that so many prompts or examples make. An example may be a pair."""
        return prompts * (self.config.rollout.n if self.has_responses else 2)

    def tokens_of_a_rank(self, prompts: int, layout: TrainLayout) -> int:
        """Return the most tokens that a rank gets of so many prompts or examples."""
        return math.ceil(math.ceil(self.rows(prompts) / layout.dp) * max(self.longest, self.whole) / layout.cp)

    def fits(self, phase: Phase) -> bool:
        if self.card is None or phase.name != "generate":
            return phase.total <= (self.card or math.inf)
        engines = self.of_engines(phase.role)
        needed = engine_weights(engines.config, self.specs[phase.role]) + engines.cache()
        needed *= engines.config.rollout.replicas_per_device
        return phase.total <= self.card and needed <= engines.config.rollout.gpu_memory_utilization * self.card + 1

    def has_room(self, only: str | None = None) -> bool:
        """Say whether the phases fit with a margin."""
        for phase in self.phases(only):
            share = _USABLE_SHARE_OF_ENGINES if phase.name == "generate" else USABLE_SHARE
            if phase.total > share * (self.card or math.inf):
                return False
        return True

    def peak_tensors(self, role: FrozenModel) -> float:
        """Return the most that PyTorch allocates on one of a role's ranks. Contexts and other roles come on top."""
        return sum(self._at_work(role))

    def _phase(self, role: str, working: list[str], name: str, exact: float, estimated: float) -> Phase:
        pool = self.placement.pool_of_role[role]
        residents = self.placement.roles_on(pool)
        exact += sum(self._resting(other) for other in residents if other not in working)
        for other in (other for other in residents if isinstance(self.roles[other], Engines | JudgeEngines)):
            engines = self.of_engines(other)
            replicas = engines.config.rollout.replicas_per_device
            if other not in working and not engines.config.rollout.free_cache_engine:
                estimated += replicas * engines.cache()
            if (other, "generate") != (role, name) and self.card:
                estimated += replicas * (_RESTING_ENGINE_BYTES + engines._logits_in_graphs())
            estimated += (replicas - 1) * _PROCESS_BYTES * bool(self.card)
        return Phase(pool, role, name, exact, estimated + _PROCESS_BYTES * len(residents) * bool(self.card))

    def _replica_at_work(self) -> float:
        """Return what a replica of one GPU needs besides its weights, its cache and its context."""
        spec = self.specs["rollout"]
        kept = max(kept_per_token(spec, layer, TrainLayout(), spec.hidden) for layer in spec.layer_specs)
        prefill = _PREFILL_CHUNK_TOKENS * kept * item_size(self.config)
        return _RESTING_ENGINE_BYTES + _LOGITS_COPIES_IN_SAMPLING * self._logits_in_graphs() + prefill

    def _logits_in_graphs(self) -> float:
        rollout = self.config.rollout
        tp = rollout.tensor_model_parallel_size
        groups = max(self.placement.size("rollout") // tp, 1)  # replicas, or their groups under DP attention
        groups *= rollout.replicas_per_device
        requests = requests_a_replica(rollout, self.rows(self.config.prompts_in_flight), groups)
        return requests * self.specs["rollout"].vocab * 4 * (_LOGITS_COPIES_UNDER_TP if tp > 1 else 1)

    def _resting(self, name: str, with_weights: bool = False) -> float:
        role = self.roles[name]
        config = self.config
        if isinstance(role, Engines | JudgeEngines):
            config = self.of_engines(name).config
            weights = config.rollout.replicas_per_device * engine_weights(config, self.specs[name])
            return 0 if config.rollout.free_cache_engine else weights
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
        stages = self.holdings(role)
        own = max((sum(size for size, stay in zip(held, stays, strict=True) if stay) for held in stages), default=0)
        return own + self._teachers_heads(role) * stays[0]

    def _at_work(self, role: FrozenModel) -> tuple[float, float]:
        """Return a working role's bytes on the stage that needs the most."""
        config = self.config
        spec = self.specs[role.name]
        megatron = role.megatron(config)
        size = item_size(config)
        layout = self.layout(role)
        is_trained = isinstance(role, TrainedModel)
        tokens = min(role.max_tokens(config), self.tokens_of_a_rank(config.data.train_batch_size, layout))
        share = spec.hidden / (layout.tp if megatron.sequence_parallel else 1)
        between = share * tokens * size
        kept = [kept_per_token(spec, layer, layout, share) * tokens * size for layer in spec.layer_specs]
        vocab = megatron_vocab(spec, layout.tp) // layout.tp * (spec.head == "language")
        trains_on_gpu = is_trained and config.trainer.device == "cuda"
        chunk = min(tokens, _GPU_TRAINING_HEAD_CHUNK_TOKENS if trains_on_gpu else _HEAD_CHUNK_TOKENS)
        keeps_logits = is_trained and role.keys(config).megatron.keeps_logits
        head: float = vocab * (tokens if keeps_logits else chunk) * 4  # its logits are in fp32
        trains_weights = is_trained and spec.lora is None
        if is_trained:  # their gradient, and the zeros that stand for the weight's
            head += vocab * (chunk + spec.hidden * trains_weights) * size
        teachers_heads = self._teachers_heads(role)
        loss = config.distillation.distillation_loss
        if config.distillation.enabled and role.name == "actor" and not loss.reads_only_sampled_token:
            head += 3 * vocab * min(tokens, _DISTRIBUTION_CHUNK_TOKENS) * 4  # two distributions, and a temporary
            head += tokens * teachers_heads / vocab  # the teachers' hidden states
        # The gradient of one layer's experts, before it is added to the fp32 one.
        experts: float = 3 * spec.hidden * spec.expert_ffn * spec.experts // layout.ep * size * trains_weights
        experts += 2 * spec.experts_per_token * share * tokens * size * bool(spec.experts)  # the tokens on their way
        mlp_gradient = 2 * spec.ffn / layout.tp * tokens * size * is_trained  # on the last stage, the head needs more
        needs = []
        stages = zip(self.holdings(role), layout.stage_layers(spec.layers) or (), strict=True)
        for stage, (held, layers) in enumerate(stages):
            in_flight = (layout.pp - stage) * is_trained  # micro-batches wait for their backward pass
            recomputed = megatron.override_transformer_config.recomputed_layers(layers, layout.vpp)
            of_stage = recomputed * between + (layers - recomputed) * sum(kept) / len(kept)
            activations = max(kept) + experts + in_flight * of_stage
            if stage == layout.pp - 1:
                needs.append((sum(held) + teachers_heads, activations + head))
            else:  # the schedule keeps each output that it has sent on
                needs.append((sum(held), activations + in_flight * between + mlp_gradient))
        return max(needs, key=sum)

    def _teachers_heads(self, role: FrozenModel) -> int:
        """Return the bytes of the teachers' output weights, which the actor's last stage holds for the exact KL."""
        keys = self.config.distillation
        if role.name != "actor" or not keys.distillation_loss.is_exact:
            return 0
        tp = role.megatron(self.config).tensor_model_parallel_size
        widths = sum(self.specs[name].hidden for name in keys.teacher_names)
        return megatron_vocab(self.specs["actor"], tp) // tp * widths * item_size(self.config)


def kept_per_token(spec: ModelSpec, layer: LayerSpec, layout: TrainLayout, hidden_share: float) -> float:
    """Estimate the elements that a layer keeps for its backward pass. One in fp32 counts as two."""
    if spec.delta and layer.mixer == "delta":
        convolved = 2 * spec.delta.key_size + spec.delta.value_size
        # The backward pass holds a state for each chunk, and its gradient.
        mixer = 7 * convolved + 8 * spec.delta.value_size + 2 * spec.delta.state_size / _DELTA_CHUNK_TOKENS
        if not has_flash_linear_attention():
            mixer += 26 * spec.delta.value_size  # the plain rule keeps its many steps, in fp32
    else:
        key_value_size = max(spec.key_value_size, spec.head_size * layout.tp * layout.cp)  # few heads are repeated
        mixer = 4 * spec.query_size + (3 if spec.latent else 6) * key_value_size
    widths = _KEPT_BY_ACTIVATION.get(spec.activation, 3)
    mlp: float = widths * spec.ffn
    if layer.has_experts:
        copies = spec.experts_per_token * (_FULLEST_EXPERTS if layout.ep > 1 else 1)
        mlp = copies * (widths * spec.expert_ffn + spec.hidden) + 3 * spec.shared_ffn
    return (6 if spec.has_output_norms else 4) * hidden_share + (mixer + mlp) / layout.tp


@cache
def has_flash_linear_attention() -> bool:
    return importlib.util.find_spec("fla") is not None


def memory_findings(budget: Budget) -> tuple[list[str], list[str]]:
    """Return faults, where the exact bytes alone exceed the card, and warnings, where only the estimates do."""
    faults = list[str]()
    warnings = list[str]()
    for phase in (phase for phase in budget.phases() if not budget.fits(phase)):
        assert budget.card
        is_certain = phase.exact > budget.card
        needed = f"about {phase.total / GIB:.0f} GiB"
        if is_certain:
            needed = f"{phase.exact / GIB:.1f} GiB before any activations"
        line = f"{phase.role}'s {phase.name} needs {needed} on each {budget.card / GIB:.0f} GiB card"
        if phase.total <= budget.card:
            line = (
                f"{phase.role}.gpu_memory_utilization leaves SGLang too little for its weights and one sequence's cache"
            )
        replicas = budget.config.rollout.replicas_per_device
        if phase.role == "rollout" and replicas > 1:
            line += f", with rollout.replicas_per_gpu={replicas}"
        (faults if is_certain else warnings).append(f"{line}; megaflow plan lists layouts that fit")
    if "rollout" in budget.roles and not faults and budget.has_small_cache():
        warnings.append(
            f"a replica's cache holds only {int(budget.cached_sequences())} whole sequence(s) of {budget.longest:,} "
            "tokens, so long responses will wait or be computed again; raise rollout.gpu_memory_utilization, or give "
            "a replica more devices"
        )
    return faults, warnings
