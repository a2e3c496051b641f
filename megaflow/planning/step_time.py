"""Estimate a step's time on H100s. Rewards, judges, tools, validation and saving are left out."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from megaflow.errors import UserError
from megaflow.models.flops import Work, training_passes
from megaflow.models.spec import ModelSpec
from megaflow.preflight.memory import rates
from megaflow.preflight.memory.budget import Budget
from megaflow.preflight.memory.fitting import decode_traffic_s
from megaflow.preflight.memory.holdings import cache_bytes_per_sequence, engine_weights, trained_parameters
from megaflow.preflight.memory.rates import BF16_BYTES, LOGIT_BYTES, PassSize, host_seconds, layers_s
from megaflow.preflight.review import Review
from megaflow.roles.actor_critic import old_pass_share
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.weights.layout import TrainLayout

_BISECTIONS = 50
_MOST_POSITIONS = 8192

_SYNCED_BYTES = 6  # of a parameter in each update: its gradient in fp32, and its new value


class Lengths(NamedTuple):
    """The lengths that a plan expects in a step, in tokens. An example counts as a response without a prompt."""

    prompt: float  # the mean
    response: float  # the mean
    responses_a_prompt: int
    positions: np.ndarray  # in a response, evenly spaced up to its limit
    still_running: np.ndarray  # the share of responses that reach each of them
    spacing: float  # of the positions

    @classmethod
    def of(cls, review: Review, mean_response: float | None = None) -> "Lengths":
        """Take from the data what it can tell. What is neither there nor given is half of its limit."""
        assert review.flow
        config = review.config
        data = config.data
        rows = review.inputs.train.lengths if review.inputs else None
        if review.flow.data == "prompts":
            prompt = data.max_prompt_length / 2 if rows is None else float(np.mean(rows))
            limit = data.max_response_length
            assumed = limit / 2
            responses = config.rollout.n
        else:
            prompt = 0
            limit = data.max_length if rows is None else max(rows)
            assumed = limit / 2 if rows is None else float(np.mean(rows))
            responses = 2 if review.flow.data == "pairs" else 1
        if mean_response is not None and not 1 <= mean_response <= limit:
            raise UserError(f"--mean-response-length={mean_response:g} should be from 1 to the longest, {limit}")
        mean = mean_response or max(assumed, 1)
        positions, spacing = np.linspace(0, limit, min(limit, _MOST_POSITIONS), endpoint=False, retstep=True)
        return cls(prompt, mean, responses, positions, _geometric(len(positions), mean / spacing), float(spacing))

    @property
    def context(self) -> float:
        """Return the tokens that a response's token attends to, on average. Long responses count for more."""
        return self.prompt + float(np.average(self.positions, weights=self.still_running))

    def work(self, prompts: float, shares_prompts: bool) -> Work:
        """Return the size of a pass over so many prompts and their responses."""
        responses = prompts * self.responses_a_prompt
        computed_prompts = prompts if shares_prompts else responses
        trained = responses * self.response
        attended = computed_prompts * self.prompt**2 / 2 + trained * self.context
        return Work(computed_prompts * self.prompt + trained, attended, trained)


def _geometric(limit: int, mean: float) -> np.ndarray:
    """Return the share of responses that reach each position, if each token is as likely as any other to end one."""
    positions = np.arange(limit)
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        goes_on = (low + high) / 2
        still_running = goes_on**positions
        if still_running.sum() < mean:
            low = goes_on
        else:
            high = goes_on
    return still_running


def _adapters_bytes(spec: ModelSpec) -> int:
    """Return what adapters move for a token in one pass. Their products are too narrow to be bound by arithmetic."""
    elements = 0
    for target in spec.lora.targets if spec.lora else ():
        inputs = spec.shape(target.kinds[0])[1]
        outputs = sum(spec.shape(kind)[0] for kind in target.kinds)
        copies = spec.experts_per_token if target.is_of_experts else 1
        elements += copies * (inputs + 4 * outputs)  # an update is written, read beside the output, and added
    return elements * BF16_BYTES


class Setting(NamedTuple):
    """All that a suggestion may change of a Megatron role."""

    layout: TrainLayout
    max_tokens: int
    recomputed: float  # the share of the layers
    share_on_host: float  # of the optimizer
    recomputes_logits: bool = True

    @classmethod
    def of(cls, budget: Budget, role: FrozenModel) -> "Setting":
        config = budget.config
        megatron = role.megatron(config)
        layout = budget.layout(role)
        if not isinstance(role, TrainedModel):
            return cls(layout, role.max_tokens(config), 0, 0, recomputes_logits=False)
        layers = max(layout.stage_layers(budget.specs[role.name].layers) or [1])
        recomputed = megatron.override_transformer_config.recomputed_layers(layers, layout.vpp) / layers
        on_host = role.keys(config).optim.override_optimizer_config.share_on_host
        return cls(layout, role.max_tokens(config), recomputed, on_host, not role.keys(config).megatron.keeps_logits)


class Workload:
    """A Megatron role's passes over a step's rows, whatever its layout: its updates, or else one forward pass."""

    def __init__(self, budget: Budget, role: FrozenModel, lengths: Lengths, forward_only: bool = False) -> None:
        config = budget.config
        prompts = config.data.train_batch_size
        self.spec = budget.specs[role.name]
        self.is_trained = isinstance(role, TrainedModel) and not forward_only
        updates = epochs = 1
        if self.is_trained:
            keys = role.keys(config)
            updates = math.ceil(prompts / (keys.ppo_mini_batch_size or prompts))
            epochs = keys.ppo_epochs
        self.passes = updates * epochs
        self.size = PassSize.of(self.spec, lengths.work(prompts / updates, config.model.share_prompts))  # of one pass
        self.adapters_bytes = _adapters_bytes(self.spec)
        self.dense_parameters, self.expert_parameters = trained_parameters(self.spec)
        self.node_size = budget.placement.node_size(role.name)

    def seconds(self, setting: Setting) -> float:
        layout = setting.layout
        micro_batches = math.ceil(self.size.tokens / layout.copies / setting.max_tokens)  # of one TP group
        micro_batch = PassSize(*(part / layout.copies / micro_batches for part in self.size))
        bubble = (layout.pp - 1) / layout.vpp
        longest_stage = max(layout.stage_layers(self.spec.layers) or ()) / self.spec.layers
        one_pass = (micro_batches + bubble) * self._micro_batch_s(setting, micro_batch)
        return self.passes * longest_stage * (one_pass + self._optimizer_s(setting))

    def _micro_batch_s(self, setting: Setting, size: PassSize) -> float:
        """Return the time of all layers and the head: that of the GPU or that of the host, whichever is longer."""
        spec = self.spec
        layout = setting.layout
        forward_passes = 1 + self.is_trained * setting.recomputed
        forward_s, backward_s = layers_s(spec, layout, size)
        head_s = self._head_s(size.head, setting.recomputes_logits) / layout.tp
        gpu_s = forward_passes * forward_s + self.is_trained * backward_s + head_s
        adapters_s = self.adapters_bytes / (layout.tp * rates.MEMORY_BYTES_A_SECOND)
        gpu_s += (forward_passes + self.is_trained) * size.tokens * (adapters_s + self._exchanges_s(layout))
        host_s = host_seconds(spec) * (forward_passes + 2 * self.is_trained) / 3
        return max(gpu_s, host_s)

    def _head_s(self, flops: float, recomputes_logits: bool) -> float:
        products = 1
        traffic = LOGIT_BYTES
        if self.is_trained:  # the backward pass reads the logits again, and writes their gradient
            products = training_passes(self.spec) + recomputes_logits
            traffic = 2 * LOGIT_BYTES + BF16_BYTES
        logits = flops / (2 * self.spec.hidden)
        return products * flops / rates.PRODUCT_FLOPS + traffic * logits / rates.MEMORY_BYTES_A_SECOND

    def _exchanges_s(self, layout: TrainLayout) -> float:
        """Return what one token's exchanges take in all layers, in one direction. None overlaps a product."""
        spec = self.spec
        heads = 2 * spec.query_size + 2 * max(spec.key_value_size, spec.head_size * layout.tp * layout.cp)
        of_tp = self._sending_s(4 * spec.hidden, layout.tp, span=layout.tp)
        of_cp = self._sending_s(heads / layout.tp, layout.cp, span=layout.tp * layout.cp)
        of_ep = self._sending_s(2 * spec.experts_per_token * spec.hidden / layout.tp, layout.ep, span=layout.ep)
        return spec.layers * BF16_BYTES * (of_tp + of_cp + of_ep)

    def _optimizer_s(self, setting: Setting) -> float:
        if not self.is_trained:
            return 0
        layout = setting.layout
        dense = self._sending_s(self.dense_parameters / layout.tp, layout.copies, span=layout.stage_size)
        expert_copies = layout.stage_size // layout.ep
        experts = self._sending_s(self.expert_parameters / layout.ep, expert_copies, span=layout.stage_size)
        own = (self.dense_parameters + self.expert_parameters) / layout.stage_size
        on_host = setting.share_on_host * own
        updating_s = on_host / rates.HOST_UPDATES_A_SECOND + (own - on_host) / rates.OPTIMIZER_PARAMETERS_A_SECOND
        return _SYNCED_BYTES * (dense + experts) + updating_s

    def _sending_s(self, size: float, ranks: int, span: int) -> float:
        return rates.sending_s(size, ranks, span, self.node_size)


def sampling_time(budget: Budget, lengths: Lengths) -> tuple[float, float]:
    """Return the seconds of sampling, and the part of them in which the GPU waits for SGLang's scheduler.

    It follows one scheduler through its even share of the step: the prompts, and then one pass for each position.
    """
    config = budget.config
    rollout = config.rollout
    schedulers = rollout.replicas_on(budget.placement.size("rollout")) * rollout.data_parallel_size
    requests = math.ceil(config.data.train_batch_size * lengths.responses_a_prompt / schedulers)
    cached = budget.cache() / cache_bytes_per_sequence(config, budget.specs["rollout"], lengths.context + 1)
    at_once = max(min(requests, rollout.max_num_seqs / rollout.data_parallel_size, cached), 1)

    # While requests wait, each that ends is replaced, and the batch stays full. Then it dwindles.
    full_passes = (requests - at_once) * lengths.response / at_once
    running = at_once * lengths.still_running
    repeats = np.r_[full_passes, lengths.spacing * np.minimum(running, 1)]  # the last may be reached by no response
    batches = np.r_[at_once, np.maximum(running, 1)]
    contexts = np.r_[lengths.context, lengths.prompt + lengths.positions]

    turns = rollout.replicas_per_device  # the GPU runs a pass of each of its replicas, one after another
    computing_s = batches * _computing_s(budget, Work(tokens=1, trained=1))
    gpu_s = turns * (decode_traffic_s(budget, batches, contexts) + computing_s)
    scheduler_s = batches * rates.SCHEDULER_S_A_TOKEN  # it prepares one pass while the GPU runs another
    prompts = requests / lengths.responses_a_prompt
    prefill = Work(prompts * lengths.prompt, prompts * lengths.prompt**2 / 2)
    seconds = turns * _computing_s(budget, prefill) + repeats @ np.maximum(gpu_s, scheduler_s)
    return float(seconds), float(repeats @ np.where(scheduler_s > gpu_s, scheduler_s, 0))


def _computing_s(budget: Budget, work: Work) -> float:
    """Return the time of a forward pass's arithmetic and exchanges, on one rank."""
    rollout = budget.config.rollout
    spec = budget.specs["rollout"]
    tp = rollout.tensor_model_parallel_size
    node_size = budget.placement.node_size("rollout")
    size = PassSize.of(spec, work)
    forward_s, _ = layers_s(spec, TrainLayout(tp, tp=tp), size)
    head_s = size.head / (tp * rates.PRODUCT_FLOPS)
    exchanged = 4 * spec.hidden * BF16_BYTES * spec.layers * work.tokens * rollout.data_parallel_size
    exchanges_s = rates.sending_s(exchanged, rollout.replica_size, rollout.replica_size, node_size)
    return forward_s + head_s + exchanges_s


class TimedPhase(NamedTuple):
    role: str
    phase: str
    seconds: float


class StepTime(NamedTuple):
    seconds: float
    phases: list[TimedPhase]
    scheduler_bound_s: float  # of the sampling


def step_time(budget: Budget, lengths: Lengths, uses_base_as_reference: bool) -> StepTime:
    """Add up sampling, forward passes and updates. Within each, roles on different pools work at once."""
    config = budget.config

    def timed(role: FrozenModel, phase: str, max_tokens: int | None = None) -> TimedPhase:
        setting = Setting.of(budget, role)
        setting = setting._replace(max_tokens=max_tokens or setting.max_tokens)
        workload = Workload(budget, role, lengths, forward_only=phase != "update")
        return TimedPhase(role.name, phase, workload.seconds(setting))

    forwards = []
    old_share = old_pass_share(config, config.actor, config.actor.router_replay.mode, budget.placement.pool_of_role)
    for role in budget.models:
        if role.name == "actor" and budget.has_responses and old_share:
            whole = timed(role, "old log-probs", config.old_policy_max_tokens)
            forwards.append(whole._replace(seconds=old_share * whole.seconds))
        if role.name == "actor" and uses_base_as_reference:
            forwards.append(timed(role, "reference"))
        if not isinstance(role, TrainedModel) or role.section == "critic":
            forwards.append(timed(role, "forward"))
    updates = [timed(role, "update") for role in budget.trained]
    moves = [TimedPhase(role.name, "offloading", _offloading_s(budget, role)) for role in budget.models]
    moves = [move for move in moves if move.seconds]
    training_s = sum(_of_busiest_pool(budget, stage) for stage in (forwards, updates, moves))
    if "rollout" not in budget.roles:
        return StepTime(training_s, [*forwards, *updates, *moves], 0)

    sampling_s, scheduler_bound_s = sampling_time(budget, lengths)
    sync = TimedPhase("rollout", "weight sync", _sync_s(budget))
    seconds = sampling_s + training_s
    if config.algorithm.allowed_staleness and not budget.placement.is_shared("rollout"):
        seconds = max(sampling_s, training_s)
    phases = [TimedPhase("rollout", "sampling", sampling_s), *forwards, *updates, sync, *moves]
    return StepTime(seconds + sync.seconds, phases, scheduler_bound_s)


def _of_busiest_pool(budget: Budget, phases: list[TimedPhase]) -> float:
    by_pool: dict[str, float] = defaultdict(float)
    for phase in phases:
        by_pool[budget.placement.pool_of_role[phase.role]] += phase.seconds
    return max(by_pool.values(), default=0)


def _offloading_s(budget: Budget, role: FrozenModel) -> float:
    """Return the time of a role's copies: trained weights both ways, frozen ones back, and Adam's state out.

    That state comes back during the update, so its return takes no further time.
    """
    if not budget.placement.is_shared(role.name):
        return 0
    spec = budget.specs[role.name]
    keys = vars(role.megatron(budget.config))
    weights_trips = 2 if isinstance(role, TrainedModel) and not spec.lora else 1
    moved = [
        weights_trips * held.parameters * keys["param_offload"] + held.optimizer * keys.get("optimizer_offload", 0)
        for held in budget.holdings(role)
    ]
    return max(moved) / rates.PINNED_BYTES_A_SECOND


def _sync_s(budget: Budget) -> float:
    """Return a weight sync's time. All of SGLang's ranks receive at once, at the rate measured within one card."""
    replicas = budget.config.rollout.replicas_per_device
    return replicas * engine_weights(budget.config, budget.specs["rollout"]) / rates.SYNC_BYTES_A_SECOND
