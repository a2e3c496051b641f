"""Trainers as a flow calls them: frozen models that give columns of a batch, and trained ones that update on it."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from megaflow.algorithms.aggregation import Aggregation, Loss, Shares
from megaflow.algorithms.episodes import SampledTokens, loss_by_episode
from megaflow.algorithms.gap import GAP_METRICS
from megaflow.algorithms.readout import USUAL_READOUT, Readout
from megaflow.algorithms.schedule import learning_rate
from megaflow.batch import ROUTES, TEMPERATURE, Batch
from megaflow.cluster.pools import Residence
from megaflow.cluster.role import Deployment, Metrics
from megaflow.config.schema import Config
from megaflow.config.schema.megatron import TrainedConfig
from megaflow.config.schema.roles import NO_REPLAY
from megaflow.errors import RunError, UserError
from megaflow.models.flops import Work, training_passes
from megaflow.models.hub import Model
from megaflow.packing.balance import PackLimits
from megaflow.packing.routes import RouteFormat, routes_fault
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.trainer.client import Trainer, added_shares
from megaflow.trainer.worker import TrainerSettings, TrainerWorker

TOKEN_COLUMNS = ("prompts", "responses", "response_mask")
COMPUTED_TOKENS = "perf/computed_tokens"
_MOST_SKIPS_IN_A_ROW = 3
_WHY_SKIPPED = (
    "because the gradient was not finite. Look for a reward or a loss that is NaN or beyond fp32's 3.4e38, "
    "or for a learning rate that is too high"
)


type RowChoice = Callable[[Batch], list[int]]


class MegatronRole(Trainer):
    def __init__(
        self, spec: FrozenModel, deployment: Deployment, config: Config, model: Model, teachers: Sequence[Model] = ()
    ) -> None:
        self.config = config
        self.step = 0
        self.max_tokens = spec.max_tokens(config)
        self._replay_mode = spec.replay_mode(config)
        self._samples = "rollout" in deployment.pool_of_role or bool(config.trainer.rollouts_from)
        settings = TrainerSettings(
            model=model,
            megatron=spec.megatron(config),
            limits=self._limits(self.max_tokens),
            limits_key=spec.budget_key,
            optim=spec.keys(config).optim if isinstance(spec, TrainedModel) else None,
            replays_routes=self._replay_mode != NO_REPLAY,
            teachers=teachers,
        )
        super().__init__(spec.name, deployment, settings)

    def begin_step(self, step: int) -> None:
        self.step = step

    def log_probs(self, batch: Batch) -> Future[Batch]:
        """Return each response token's log-prob as `<role>_log_probs`. Sampled tokens get the rollout's temperature."""
        self._require_head("language", "log_probs")
        return self._column(self.name, batch, self.max_tokens, "log_probs", f"{self.name}_log_probs")

    def base_log_probs(self, batch: Batch, name: str) -> Future[Batch]:
        """Return `<name>_log_probs`, as a frozen role of that name would that has this model without its adapters."""

        def column() -> Batch:
            arguments = batch.only(*TOKEN_COLUMNS), self.limits, self._temperature(batch)
            outputs = self.group.call(TrainerWorker.infer_with_base, *arguments).result()
            return Batch(**{f"{name}_log_probs": outputs["log_probs"]})

        return self.submit(name, Residence.WEIGHTS, column)

    def read_out(self, batch: Batch, readout: Readout, temperature: float) -> Future[Batch]:
        """Return the outputs of a teacher's head, at a temperature that the caller chooses."""
        infer = partial(self.infer, batch.only(*TOKEN_COLUMNS), self.limits, temperature, readout=readout)
        return self.submit(self.name, Residence.WEIGHTS, infer)

    def values(self, batch: Batch) -> Future[Batch]:
        self._require_head("value", "values")
        return self._column("values", batch, self.max_tokens, "predictions", "values")

    def _require_head(self, head: str, call: str) -> None:
        if self.model.spec.head != head:
            raise UserError(f"the {self.name} has a {self.model.spec.head} head, so it gives no {call}")

    def _column(self, phase: str, batch: Batch, max_tokens: int, output: str, column: str) -> Future[Batch]:
        return self.submit(phase, Residence.WEIGHTS, lambda: Batch(**{column: self._infer(batch, max_tokens)[output]}))

    def _infer(
        self, batch: Batch, max_tokens: int, records_routes: bool = False, readout: Readout = USUAL_READOUT
    ) -> Batch:
        rows = batch.only(*TOKEN_COLUMNS, *readout.inputs).join(self._routes_of(batch))
        return self.infer(rows, self._limits(max_tokens), self._temperature(batch), records_routes, readout)

    def _limits(self, max_tokens: int) -> PackLimits:
        return PackLimits(max_tokens, share_prompts=self.config.model.share_prompts)

    def _routes_of(self, batch: Batch) -> Batch | None:
        """Return the batch's routes if this role replays them. Any other role's routers choose for themselves."""
        if self._replay_mode == NO_REPLAY or not batch.has_routes:
            return None
        if fault := routes_fault(batch, RouteFormat.of(self.model.spec)):
            raise RunError(f"step {self.step}: the {self.name} cannot replay the column {ROUTES}: {fault}")
        return batch.only(ROUTES)

    def _temperature(self, batch: Batch) -> float:
        """Return the temperature of the rows' log-probs: their own, that of their sampling, or else 1."""
        if TEMPERATURE in batch:
            return _one_temperature(batch[TEMPERATURE])
        of_sampling = self.config.rollout.temperature
        if batch.is_sampled:
            return of_sampling
        if self._samples and of_sampling != 1 and self.model.spec.head == "language":
            raise UserError(
                f"the {self.name} cannot tell whether these rows were sampled at rollout.temperature={of_sampling:g}. "
                f"Keep their column rollout_log_probs, or give them a column {TEMPERATURE}, such as one of ones"
            )
        return 1.0


class TrainedRole(MegatronRole):
    def __init__(
        self, spec: TrainedModel, deployment: Deployment, config: Config, model: Model, teachers: Sequence[Model] = ()
    ) -> None:
        super().__init__(spec, deployment, config, model, teachers)
        self._own: TrainedConfig = spec.keys(config)
        # The step of each version of the weights: first of those that it starts with, then of each call that updates.
        self.update_steps = [0]
        self._reports: list[Future[Metrics]] = []
        self._skips_in_a_row = 0
        self._has_learned = False

    def take_reports(self) -> list[Future[Metrics]]:
        """Hand over the work since the last call, so that the run sees its failures even if the flow does not look."""
        reports = self._reports
        self._reports = []
        return reports

    def progress(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of skipped updates, so that a restart does not forgive them."""
        return {"skips_in_a_row": self._skips_in_a_row, "has_learned": self._has_learned}

    def restore_progress(self, saved: Mapping[str, Any]) -> None:
        self._skips_in_a_row = saved.get("skips_in_a_row", 0)
        self._has_learned = saved.get("has_learned", True)

    def require_progress(self) -> None:
        """Refuse to finish a run that is too short for the limit on skipped updates, and has skipped them all."""
        if self._skips_in_a_row and not self._has_learned:
            raise RunError(f"the {self.name} skipped all of its updates, {_WHY_SKIPPED}")

    def train(self, batch: Batch, loss: Callable[..., Shares], step: int, prefix: str = "train") -> Future[Metrics]:
        """Make one update for each mini-batch, on `loss(rows, aggregate=...)`."""
        return self._optimize(batch, self._over_epochs(partial(self._mini_batches, batch, loss), step), step, prefix)

    def evaluate(self, batch: Batch, loss: Callable[..., Shares]) -> Future[Metrics]:
        """Return what `train` would report if the batch were one mini-batch, with nothing updated."""
        return self._shares_of(batch, loss, self._aggregation(batch))

    def _shares_of(self, batch: Batch, loss: Callable[..., Shares], aggregate: Aggregation) -> Future[Metrics]:

        def evaluate() -> Metrics:
            rows = batch.join(self._infer(batch, self.max_tokens, readout=self._readout(batch)))
            metrics = loss(rows, aggregate=aggregate)[1]
            return _prefixed("val", {_apart_from_training(name): value for name, value in metrics.items()})

        return self.submit("testing", Residence.WEIGHTS, evaluate)

    def _readout(self, batch: Batch) -> Readout:
        """Return what this role's loss needs of the head."""
        return USUAL_READOUT

    def _aggregation(self, batch: Batch) -> Aggregation:
        return Aggregation.over(batch["response_mask"], self._own.loss_agg_mode, self._own.loss_scale_factor)

    def _over_epochs(
        self, of_epoch: Callable[[int | None], list[tuple[Batch, Loss]]], step: int
    ) -> list[tuple[Batch, Loss]]:
        """Return the mini-batches of all passes over a batch. `of_epoch` gets the seed of its order, if it has one."""
        if not self._own.shuffle:
            return of_epoch(None) * self._own.ppo_epochs
        seeds = (hash((self.config.trainer.seed, step, epoch)) for epoch in range(self._own.ppo_epochs))
        return [mini_batch for seed in seeds for mini_batch in of_epoch(seed)]

    def _mini_batches(
        self, batch: Batch, loss: Callable[..., Shares], seed: int | None, computed: RowChoice | None = None
    ) -> list[tuple[Batch, Loss]]:
        """Cut the mini-batches before any balancing, so that no layout can change them. A group stays together."""
        groups = batch.rows_by("group")
        if seed is not None:
            groups = random.Random(seed).sample(groups, len(groups))
        size = self._own.ppo_mini_batch_size
        assert size
        parts = [
            [row for rows in groups[first : first + size] for row in rows] for first in range(0, len(groups), size)
        ]
        read = batch.tensors().without(ROUTES).join(self._routes_of(batch))
        return [self._with_loss(part, loss, computed) for part in read.split(parts)]

    def _with_loss(
        self, rows: Batch, loss: Callable[..., Shares], computed: RowChoice | None = None
    ) -> tuple[Batch, Loss]:
        """Bind a mini-batch's divisors to its loss. In a mean over sequences, an episode's rows count as one.

        Only the rows that are `computed` are returned, but the divisors are those of all.
        """
        aggregate = self._aggregation(rows)
        if rows.has_agents:
            mask = rows["response_mask"]
            rows = rows.join(episode_lengths=mask.like(mask.spread(SampledTokens(rows).trained_by_row())))
            episodes = len(rows["episode"][mask.sum() > 0].unique())
            aggregate = replace(aggregate, sequences=max(episodes, 1))
            loss = partial(loss_by_episode, loss=loss)
        if computed and len(chosen := computed(rows)) < len(rows):
            rows = rows.select(chosen)
            aggregate = replace(aggregate, measured_tokens=int(rows["response_mask"].values.sum()))
        return rows, partial(loss, aggregate=aggregate)

    def _optimize(
        self, batch: Batch, mini_batches: list[tuple[Batch, Loss]], step: int, prefix: str, known: Metrics | None = None
    ) -> Future[Metrics]:
        """Queue the updates on a batch. Their metrics come with those that are `known` already."""
        keys = self._own
        assert self.config.trainer.total_training_steps
        limits = replace(self.limits, max_rows=keys.ppo_micro_batch_size_per_gpu)
        of_head = self._temperature(batch), self._readout(batch)
        lr = learning_rate(keys.optim, step, self.config.trainer.total_training_steps)

        def update() -> Metrics:
            history = defaultdict(list)
            norms: list[float] = []
            done: list[Work] = []
            began = time.perf_counter()
            for rows, loss in mini_batches:
                replicas = self.group.call(TrainerWorker.train, rows, loss, limits, lr, *of_head).result()
                shares, gradient_norms, works = zip(*replicas, strict=True)
                done += works
                for name, total in added_shares(shares).items():
                    if name not in GAP_METRICS or not norms:  # after an update, the weights are not the sampler's
                        history[name].append(total)
                norms.append(gradient_norms[0])
                self._count_skips(norms[-1], step)
            usage = self._usage(Work.total(done), time.perf_counter() - began)
            skipped = sum(not math.isfinite(norm) for norm in norms)
            means = {name: fmean(values) for name, values in history.items()}
            progress = {"grad_norm": fmean(norms), "lr": lr, "skipped_updates": skipped}
            return _prefixed(prefix, means | usage | progress) | (known or {})

        self._count_update()
        self._reports.append(self.submit(f"update_{self.name}", Residence.ALL, update))
        return self._reports[-1]

    def _count_update(self) -> None:
        super()._count_update()
        self.update_steps.append(self.step)

    def _count_skips(self, gradient_norm: float, step: int) -> None:
        if math.isfinite(gradient_norm):
            self.optimizer_updates += 1
            self._has_learned = True
            self._skips_in_a_row = 0
            return
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise RunError(
                f"step {step}: the {self.name} skipped {self._skips_in_a_row} updates in a row, {_WHY_SKIPPED}"
            )

    def _usage(self, work: Work, seconds: float) -> Metrics:
        """Return the fullest device's memory, the MFU of the updates that did this work, and the actor's tokens."""
        peaks, memories = zip(*self.group.call(TrainerWorker.gauges).result(), strict=True)
        usage = {name: max(memory.get(name, 0) for memory in memories) for name in memories[0]}
        if all(peaks):
            usage[f"perf/mfu/{self.name}"] = (
                training_passes(self.model.spec) * work.flops(self.model.spec) / seconds / sum(peaks)
            )
        if self.name == "actor":
            usage[COMPUTED_TOKENS] = work.tokens
        return usage


def _one_temperature(column: Any) -> float:
    values = set(column.tolist()) if isinstance(column, Tensor) and column.dim() == 1 else set()
    if len(values) != 1 or not min(values) > 0:
        raise UserError(f"the column {TEMPERATURE} should be a tensor that has one positive number for all rows")
    return float(values.pop())


def _apart_from_training(name: str) -> str:
    return f"val/{name}" if name.startswith("distillation/") else name


def _prefixed(prefix: str, metrics: Mapping[str, Any]) -> Metrics:
    return {name if "/" in name else f"{prefix}/{name}": float(value) for name, value in metrics.items()}


class BaseOfActor:
    """It has no workers and no memory of its own. Its passes are queued on the actor's."""

    name = "ref"

    def __init__(self, actor: MegatronRole) -> None:
        self._actor = actor

    def log_probs(self, batch: Batch) -> Future[Batch]:
        return self._actor.base_log_probs(batch, self.name)
