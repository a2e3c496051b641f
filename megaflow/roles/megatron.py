"""The Megatron roles: the actor, the critic and the frozen reference."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.losses import Shares, policy_loss, value_loss
from megaflow.algorithms.schedule import learning_rate
from megaflow.batch import Batch
from megaflow.cluster.group import Replicas
from megaflow.cluster.pools import Residence
from megaflow.config.schema import Config
from megaflow.config.schema.megatron import MegatronConfig, OptimConfig, TrainedConfig
from megaflow.data.balance import PackLimits
from megaflow.roles.role import Metrics, Role, Stage
from megaflow.roles.trainer_worker import TrainerWorker
from megaflow.weights.hub import Model
from megaflow.weights.layout import TrainLayout

_TOKENS = ("prompts", "responses", "response_mask")


class MegatronRole(Role):
    def __init__(
        self, name: str, stage: Stage, config: Config, model: Model, megatron: MegatronConfig, optim: OptimConfig | None
    ) -> None:
        super().__init__(name, TrainerWorker, stage)
        self.config, self.model = config, model
        self.layout = layout = TrainLayout.of(megatron, self.pool.size)
        self.group.replicas = Replicas([layout.replica_of(rank) for rank in range(layout.world)], layout.output_ranks())

        def start() -> None:
            self.group.wait_until_up()
            url = self.group.call(TrainerWorker.open_rendezvous, [0]).result()[0]
            self.group.call(TrainerWorker.start, url, layout.world, model, megatron, stage.dtype, optim).result()

        self.started = self.submit("start", Residence.ALL, start)

    def reside(self, residence: Residence) -> None:
        self.group.call(TrainerWorker.reside, residence >= Residence.WEIGHTS, residence is Residence.ALL).result()

    def export(self, target: Path) -> Future[Any]:
        """Write the model in Hugging Face format."""
        return self.submit("export", Residence.WEIGHTS, lambda: self.group.call(TrainerWorker.export, target).result())

    def _infer(self, phase: str, batch: Batch, max_tokens: int, output: str, column: str) -> Future[Batch]:
        limits = PackLimits(max_tokens, share_prompts=self.config.model.share_prompts)

        def infer() -> Batch:
            call = self.group.call(TrainerWorker.infer, batch.only(*_TOKENS), limits, self.config.rollout.temperature)
            return Batch(**{column: call.result()[output]})

        return self.submit(phase, Residence.WEIGHTS, infer)


class TrainedRole(MegatronRole):
    def __init__(self, name: str, stage: Stage, config: Config, model: Model, own: TrainedConfig) -> None:
        super().__init__(name, stage, config, model, own.megatron, own.optim)
        self._own = own

    def save(self, folder: Path) -> Future[Any]:
        return self.submit(
            "save_checkpoint", Residence.ALL, lambda: self.group.call(TrainerWorker.save, folder).result()
        )

    def resume_optimizer(self) -> Future[Any]:
        return self.submit("start", Residence.ALL, lambda: self.group.call(TrainerWorker.resume_optimizer).result())

    def _update(self, batch: Batch, loss: Callable[..., Shares], step: int) -> Future[Metrics]:
        """Mini-batches are cut in the sampler's order, before any balancing, so no layout can change them."""
        own, config = self._own, self.config
        assert own.ppo_mini_batch_size and config.trainer.total_training_steps
        size = own.ppo_mini_batch_size * config.rollout.n
        limits = PackLimits(own.ppo_max_token_len_per_gpu, own.ppo_micro_batch_size_per_gpu, config.model.share_prompts)
        lr = learning_rate(own.optim, step, config.trainer.total_training_steps)

        def update() -> Metrics:
            rows = range(len(batch))
            mini_batches = batch.tensors().split([rows[first : first + size] for first in rows[::size]])
            history, norms = defaultdict(list), []
            for mini_batch in mini_batches * own.ppo_epochs:
                aggregate = Aggregation.over(mini_batch["response_mask"], own.loss_agg_mode, own.loss_scale_factor)
                mini_loss = partial(loss, config=own, aggregate=aggregate)
                replicas = self.group.call(
                    TrainerWorker.train, mini_batch, mini_loss, limits, lr, config.rollout.temperature
                ).result()
                totals: Counter[str] = Counter()
                for shares, _ in replicas:
                    totals.update(shares)
                for name, total in totals.items():
                    history[name].append(total)
                norms.append(replicas[0][1])
            return {name: fmean(values) for name, values in history.items()} | {
                f"{self.name}/grad_norm": fmean(norms),
                f"{self.name}/lr": lr,
                f"{self.name}/skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            }

        return self.submit(f"update_{self.name}", Residence.ALL, update)


class Actor(TrainedRole):
    def __init__(self, stage: Stage, config: Config, model: Model) -> None:
        super().__init__("actor", stage, config, model, config.actor)

    def old_log_probs(self, batch: Batch) -> Future[Batch]:
        max_tokens = self.config.rollout.log_prob_max_token_len_per_gpu
        return self._infer("old_log_prob", batch, max_tokens, "log_probs", "old_log_probs")

    def update(self, batch: Batch, step: int) -> Future[Metrics]:
        return self._update(batch, policy_loss, step)


class Critic(TrainedRole):
    def __init__(self, stage: Stage, config: Config, model: Model) -> None:
        super().__init__("critic", stage, config, model, config.critic)

    def values(self, batch: Batch) -> Future[Batch]:
        return self._infer("values", batch, self.config.critic.ppo_max_token_len_per_gpu, "predictions", "values")

    def update(self, batch: Batch, step: int) -> Future[Metrics]:
        return self._update(batch, value_loss, step)


class Reference(MegatronRole):
    def __init__(self, stage: Stage, config: Config, model: Model) -> None:
        super().__init__("ref", stage, config, model, config.ref.megatron, optim=None)

    def log_probs(self, batch: Batch) -> Future[Batch]:
        return self._infer("ref", batch, self.config.ref.log_prob_max_token_len_per_gpu, "log_probs", "ref_log_probs")
