"""The Megatron roles: frozen models and trained ones."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from megaflow.algorithms.aggregation import Aggregation, Loss, Shares
from megaflow.algorithms.losses import LOGPROB_GAP
from megaflow.algorithms.schedule import learning_rate
from megaflow.batch import Batch
from megaflow.cluster.group import Replicas
from megaflow.cluster.pools import Residence
from megaflow.config.schema import Config
from megaflow.config.schema.megatron import TrainedConfig
from megaflow.data.balance import PackLimits, rows_by_prompt
from megaflow.models.flops import forward_flops
from megaflow.models.hub import Model
from megaflow.roles.role import Deployment, Metrics, Role
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.roles.trainer_worker import TrainerWorker
from megaflow.weights.layout import TrainLayout

_TOKENS = ("prompts", "responses", "response_mask")


class MegatronRole(Role):
    def __init__(self, spec: FrozenModel, deployment: Deployment, config: Config, model: Model) -> None:
        super().__init__(spec.name, TrainerWorker, deployment)
        self.config, self.model, self.max_tokens = config, model, spec.max_tokens(config)
        megatron = spec.megatron(config)
        optim = spec.keys(config).optim if isinstance(spec, TrainedModel) else None
        self.layout = layout = TrainLayout.of(megatron, self.pool.size)
        self.group.replicas = Replicas([layout.replica_of(rank) for rank in range(layout.world)], layout.output_ranks())

        def start() -> None:
            self.group.wait_until_up()
            url = self.group.call(TrainerWorker.open_rendezvous, [0]).result()[0]
            self.group.call(TrainerWorker.start, url, layout.world, model, megatron, deployment.dtype, optim).result()

        self.started = self.submit("start", Residence.ALL, start)

    def reside(self, residence: Residence) -> None:
        self.group.call(TrainerWorker.reside, residence >= Residence.WEIGHTS, residence is Residence.ALL).result()

    def export(self, target: Path) -> Future[Any]:
        """Write the model in Hugging Face format."""
        return self.submit("export", Residence.WEIGHTS, lambda: self.group.call(TrainerWorker.export, target).result())

    def log_probs(self, batch: Batch) -> Future[Batch]:
        """Of each response token, as the column `<role>_log_probs`. Sampled tokens get the rollout's temperature."""
        return self._column(self.name, batch, self.max_tokens, "log_probs", f"{self.name}_log_probs")

    def values(self, batch: Batch) -> Future[Batch]:
        return self._column("values", batch, self.max_tokens, "predictions", "values")

    def _column(self, phase: str, batch: Batch, max_tokens: int, output: str, column: str) -> Future[Batch]:
        return self.submit(phase, Residence.WEIGHTS, lambda: Batch(**{column: self._infer(batch, max_tokens)[output]}))

    def _infer(self, batch: Batch, max_tokens: int) -> Batch:
        limits = PackLimits(max_tokens, share_prompts=self.config.model.share_prompts)
        return self.group.call(TrainerWorker.infer, batch.only(*_TOKENS), limits, self._temperature(batch)).result()

    def _temperature(self, batch: Batch) -> float:
        return self.config.rollout.temperature if "rollout_log_probs" in batch else 1.0


class TrainedRole(MegatronRole):
    def __init__(self, spec: TrainedModel, deployment: Deployment, config: Config, model: Model) -> None:
        super().__init__(spec, deployment, config, model)
        self._own: TrainedConfig = spec.keys(config)

    def begin_save(self, folder: Path) -> Future[Any]:
        """The future is done once the state is copied to the host. The ranks write it while they go on."""
        return self.submit(
            "save_checkpoint", Residence.ALL, lambda: self.group.call(TrainerWorker.begin_save, folder).result()
        )

    def check_save(self) -> None:
        self.group.call(TrainerWorker.check_save).result()

    def finish_save(self, is_needless: Callable[[], bool]) -> None:
        self.group.call(TrainerWorker.finish_save).wait(is_needless)

    def resume_optimizer(self) -> Future[Any]:
        return self.submit("start", Residence.ALL, lambda: self.group.call(TrainerWorker.resume_optimizer).result())

    def train(self, batch: Batch, loss: Callable[..., Shares], step: int, prefix: str = "train") -> Future[Metrics]:
        """One update for each mini-batch, on `loss(rows, aggregate=...)`."""
        return self._optimize(self._mini_batches(batch, loss), step, prefix)

    def evaluate(self, batch: Batch, loss: Callable[..., Shares]) -> Future[Metrics]:
        """What `train` would report if the batch were one mini-batch, with nothing updated."""

        def evaluate() -> Metrics:
            rows = batch.join(self._infer(batch, self.max_tokens))
            return _prefixed("val", loss(rows, aggregate=self._aggregation(batch))[1])

        return self.submit("testing", Residence.WEIGHTS, evaluate)

    def _aggregation(self, batch: Batch) -> Aggregation:
        return Aggregation.over(batch["response_mask"], self._own.loss_agg_mode, self._own.loss_scale_factor)

    def _mini_batches(self, batch: Batch, loss: Callable[..., Shares]) -> list[tuple[Batch, Loss]]:
        """They are cut in the sampler's order, before any balancing, so no layout can change them."""
        groups, size = batch.rows_by("group"), self._own.ppo_mini_batch_size
        assert size
        parts = [
            [row for rows in groups[first : first + size] for row in rows] for first in range(0, len(groups), size)
        ]
        return [(part, partial(loss, aggregate=self._aggregation(part))) for part in batch.tensors().split(parts)]

    def _optimize(self, mini_batches: list[tuple[Batch, Loss]], step: int, prefix: str) -> Future[Metrics]:
        own, config = self._own, self.config
        assert config.trainer.total_training_steps
        limits = PackLimits(own.ppo_max_token_len_per_gpu, own.ppo_micro_batch_size_per_gpu, config.model.share_prompts)
        lr = learning_rate(own.optim, step, config.trainer.total_training_steps)

        def update() -> Metrics:
            history, norms, began = defaultdict(list), list[float](), time.perf_counter()
            for rows, loss in mini_batches * own.ppo_epochs:
                replicas = self.group.call(
                    TrainerWorker.train, rows, loss, limits, lr, self._temperature(rows)
                ).result()
                for name, total in _added(shares for shares, _ in replicas).items():
                    if name != LOGPROB_GAP or not norms:  # after an update, these are no longer the sampler's weights
                        history[name].append(total)
                norms.append(replicas[0][1])
            usage = self._usage([rows for rows, _ in mini_batches], (time.perf_counter() - began) / own.ppo_epochs)
            skipped = sum(not math.isfinite(norm) for norm in norms)
            means = {name: fmean(values) for name, values in history.items()}
            return _prefixed(prefix, means | usage | {"grad_norm": fmean(norms), "lr": lr, "skipped_updates": skipped})

        return self.submit(f"update_{self.name}", Residence.ALL, update)

    def _usage(self, batches: list[Batch], seconds: float) -> Metrics:
        """The fullest device's memory, and the MFU of one pass over the batches, with each shared prompt once."""
        peaks, memories = zip(*self.group.call(TrainerWorker.gauges).result(), strict=True)
        usage = {name: max(memory.get(name, 0) for memory in memories) for name in memories[0]}
        flops = 0.0
        for batch in batches:
            prompts, responses, trained = (
                batch["prompts"].lengths,
                batch["responses"].lengths,
                batch["response_mask"].sum(),
            )
            for rows in rows_by_prompt(batch, self.config.model.share_prompts):
                flops += 3 * forward_flops(
                    self.model.spec, prompts[rows[0]], [responses[row] for row in rows], float(trained[rows].sum())
                )
        return usage | ({f"perf/mfu/{self.name}": flops / seconds / sum(peaks)} if all(peaks) else {})


def _added(shares: Iterable[Mapping[str, float]]) -> Mapping[str, float]:
    totals: Counter[str] = Counter()
    for share in shares:
        totals.update(share)
    return totals


def _prefixed(prefix: str, metrics: Mapping[str, Any]) -> Metrics:
    return {name if "/" in name else f"{prefix}/{name}": float(value) for name, value in metrics.items()}
