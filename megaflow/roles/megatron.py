"""The Megatron roles: frozen models and trained ones."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from megaflow.algorithms.aggregation import Aggregation, Loss, Shares
from megaflow.algorithms.episodes import SampledTokens, loss_by_episode
from megaflow.algorithms.losses import LOGPROB_GAP
from megaflow.algorithms.schedule import learning_rate
from megaflow.batch import Batch
from megaflow.cluster.group import Replicas
from megaflow.cluster.pools import Residence
from megaflow.config.schema import Config
from megaflow.config.schema.megatron import TrainedConfig
from megaflow.data.balance import PackLimits
from megaflow.errors import RunError, UserError
from megaflow.models.flops import Work
from megaflow.models.hub import Model
from megaflow.roles.role import Deployment, Metrics, Role
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.roles.trainer_worker import TrainerWorker
from megaflow.weights.layout import TrainLayout

TOKEN_COLUMNS = ("prompts", "responses", "response_mask")
COMPUTED_TOKENS = "perf/computed_tokens"
_MOST_SKIPS_IN_A_ROW = 3
_WHY_SKIPPED = (
    "because the gradient was not finite. Look for a reward or a loss that is NaN or beyond fp32's 3.4e38, "
    "or for a learning rate that is too high"
)


class MegatronRole(Role):
    def __init__(self, spec: FrozenModel, deployment: Deployment, config: Config, model: Model) -> None:
        super().__init__(spec.name, TrainerWorker, deployment)
        self.config = config
        self.model = model
        self.max_tokens = spec.max_tokens(config)
        megatron = spec.megatron(config)
        optim = spec.keys(config).optim if isinstance(spec, TrainedModel) else None
        self.layout = layout = TrainLayout.of(megatron, self.pool.size)
        replica_of_rank = [layout.replica_of(rank) for rank in range(layout.world)]
        self.group.replicas = Replicas(replica_of_rank, layout.output_ranks(), config.model.share_prompts)

        def start() -> None:
            self.group.wait_until_up()
            url = self.group.call(TrainerWorker.open_rendezvous, [0]).result()[0]
            self.group.call(TrainerWorker.start, url, layout.world, model, megatron, deployment.dtype, optim).result()

        self.started = self.submit("start", Residence.ALL, start)

    def reside(self, residence: Residence) -> None:
        self.group.call(TrainerWorker.reside, residence >= Residence.WEIGHTS, residence is Residence.ALL).result()

    def log_probs(self, batch: Batch) -> Future[Batch]:
        """Return each response token's log-prob as `<role>_log_probs`. Sampled tokens get the rollout's temperature."""
        self._require_head("language", "log_probs")
        return self._column(self.name, batch, self.max_tokens, "log_probs", f"{self.name}_log_probs")

    def values(self, batch: Batch) -> Future[Batch]:
        self._require_head("value", "values")
        return self._column("values", batch, self.max_tokens, "predictions", "values")

    def _require_head(self, head: str, call: str) -> None:
        if self.model.spec.head != head:
            raise UserError(f"the {self.name} has a {self.model.spec.head} head, so it gives no {call}")

    def _column(self, phase: str, batch: Batch, max_tokens: int, output: str, column: str) -> Future[Batch]:
        return self.submit(phase, Residence.WEIGHTS, lambda: Batch(**{column: self._infer(batch, max_tokens)[output]}))

    def _infer(self, batch: Batch, max_tokens: int) -> Batch:
        limits = PackLimits(max_tokens, share_prompts=self.config.model.share_prompts)
        return self.group.call(
            TrainerWorker.infer, batch.only(*TOKEN_COLUMNS), limits, self._temperature(batch)
        ).result()

    def _temperature(self, batch: Batch) -> float:
        return self.config.rollout.temperature if "rollout_log_probs" in batch else 1.0


class TrainedRole(MegatronRole):
    def __init__(self, spec: TrainedModel, deployment: Deployment, config: Config, model: Model) -> None:
        super().__init__(spec, deployment, config, model)
        self._own: TrainedConfig = spec.keys(config)
        # The step of each version of the weights: first of those that it starts with, then of each call that updates.
        self.update_steps = [0]
        self._reports: list[Future[Metrics]] = []
        self._skips_in_a_row = 0
        self._has_learned = False

    @property
    def version(self) -> int:
        """Return the number of calls so far that update the weights, whether or not they have run yet."""
        return len(self.update_steps) - 1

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

    def export(self, target: Path) -> Future[Any]:
        """Write the model in Hugging Face format."""

        def export() -> None:
            self._require_finite_weights()
            self.group.call(TrainerWorker.export, target).result()

        return self.submit("export", Residence.WEIGHTS, export)

    def begin_save(self, folder: Path) -> Future[Any]:
        """Start saving.

        The future is done once the state is copied to the host. The ranks write it while they go on.
        """

        def copy_state() -> None:
            self._require_finite_weights()
            self.group.call(TrainerWorker.begin_save, folder).result()

        return self.submit("save_checkpoint", Residence.ALL, copy_state)

    def check_save(self) -> None:
        self.group.call(TrainerWorker.check_save).result()

    def finish_save(self, is_needless: Callable[[], bool]) -> None:
        self.group.call(TrainerWorker.finish_save).wait(is_needless)

    def resume_optimizer(self) -> Future[Any]:
        return self.submit("start", Residence.ALL, lambda: self.group.call(TrainerWorker.resume_optimizer).result())

    def train(self, batch: Batch, loss: Callable[..., Shares], step: int, prefix: str = "train") -> Future[Metrics]:
        """Make one update for each mini-batch, on `loss(rows, aggregate=...)`."""
        return self._optimize(self._mini_batches(batch, loss), step, prefix)

    def evaluate(self, batch: Batch, loss: Callable[..., Shares]) -> Future[Metrics]:
        """Return what `train` would report if the batch were one mini-batch, with nothing updated."""

        def evaluate() -> Metrics:
            rows = batch.join(self._infer(batch, self.max_tokens))
            return _prefixed("val", loss(rows, aggregate=self._aggregation(batch))[1])

        return self.submit("testing", Residence.WEIGHTS, evaluate)

    def _aggregation(self, batch: Batch) -> Aggregation:
        return Aggregation.over(batch["response_mask"], self._own.loss_agg_mode, self._own.loss_scale_factor)

    def _mini_batches(self, batch: Batch, loss: Callable[..., Shares]) -> list[tuple[Batch, Loss]]:
        """Cut the mini-batches in the sampler's order, before any balancing, so that no layout can change them."""
        groups = batch.rows_by("group")
        size = self._own.ppo_mini_batch_size
        assert size
        parts = [
            [row for rows in groups[first : first + size] for row in rows] for first in range(0, len(groups), size)
        ]
        return [self._with_loss(part, loss) for part in batch.tensors().split(parts)]

    def _with_loss(self, rows: Batch, loss: Callable[..., Shares]) -> tuple[Batch, Loss]:
        """Bind a mini-batch's divisors to its loss. In a mean over sequences, an episode's rows count as one."""
        aggregate = self._aggregation(rows)
        if "episode" not in rows:
            return rows, partial(loss, aggregate=aggregate)
        mask = rows["response_mask"]
        rows = rows.join(episode_lengths=mask.like(mask.spread(SampledTokens(rows).trained_by_row())))
        episodes = len(rows["episode"][mask.sum() > 0].unique())
        return rows, partial(loss_by_episode, loss=loss, aggregate=replace(aggregate, sequences=max(episodes, 1)))

    def _optimize(
        self, mini_batches: list[tuple[Batch, Loss]], step: int, prefix: str, known: Metrics | None = None
    ) -> Future[Metrics]:
        """Queue the updates. Their metrics come with those that are `known` already."""
        keys = self._own
        assert self.config.trainer.total_training_steps
        share_prompts = self.config.model.share_prompts
        limits = PackLimits(keys.ppo_max_token_len_per_gpu, keys.ppo_micro_batch_size_per_gpu, share_prompts)
        lr = learning_rate(keys.optim, step, self.config.trainer.total_training_steps)

        def update() -> Metrics:
            history = defaultdict(list)
            norms: list[float] = []
            done: list[Work] = []
            began = time.perf_counter()
            for rows, loss in (mini_batch for _ in range(keys.ppo_epochs) for mini_batch in mini_batches):
                temperature = self._temperature(rows)
                replicas = self.group.call(TrainerWorker.train, rows, loss, limits, lr, temperature).result()
                shares, gradient_norms, works = zip(*replicas, strict=True)
                done += works
                for name, total in _added(shares).items():
                    if name != LOGPROB_GAP or not norms:  # after an update, these are no longer the sampler's weights
                        history[name].append(total)
                norms.append(gradient_norms[0])
                self._count_skips(norms[-1], step)
            usage = self._usage(Work.total(done), time.perf_counter() - began)
            skipped = sum(not math.isfinite(norm) for norm in norms)
            means = {name: fmean(values) for name, values in history.items()}
            progress = {"grad_norm": fmean(norms), "lr": lr, "skipped_updates": skipped}
            return _prefixed(prefix, means | usage | progress) | (known or {})

        self.update_steps.append(self.step)
        self._reports.append(self.submit(f"update_{self.name}", Residence.ALL, update))
        return self._reports[-1]

    def _count_skips(self, gradient_norm: float, step: int) -> None:
        if math.isfinite(gradient_norm):
            self._has_learned = True
            self._skips_in_a_row = 0
            return
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise RunError(
                f"step {step}: the {self.name} skipped {self._skips_in_a_row} updates in a row, {_WHY_SKIPPED}"
            )

    def _require_finite_weights(self) -> None:
        if not all(self.group.call(TrainerWorker.has_finite_weights).result()):
            raise RunError(f"some of the {self.name}'s weights are not finite, so they are neither saved nor exported")

    def _usage(self, work: Work, seconds: float) -> Metrics:
        """Return the fullest device's memory, the MFU of the updates that did this work, and the actor's tokens."""
        peaks, memories = zip(*self.group.call(TrainerWorker.gauges).result(), strict=True)
        usage = {name: max(memory.get(name, 0) for memory in memories) for name in memories[0]}
        if all(peaks):
            usage[f"perf/mfu/{self.name}"] = 3 * work.flops(self.model.spec) / seconds / sum(peaks)
        if self.name == "actor":
            usage[COMPUTED_TOKENS] = work.tokens
        return usage


def _added(shares: Iterable[Mapping[str, float]]) -> Mapping[str, float]:
    totals: Counter[str] = Counter()
    for share in shares:
        totals.update(share)
    return totals


def _prefixed(prefix: str, metrics: Mapping[str, Any]) -> Metrics:
    return {name if "/" in name else f"{prefix}/{name}": float(value) for name, value in metrics.items()}
