"""The rollout role: SGLang replicas that serve the actor's weights."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from megaflow.batch import Batch
from megaflow.cluster.group import Replicas
from megaflow.cluster.pools import Residence
from megaflow.engines.sglang.messages import Response, seed_of
from megaflow.engines.sglang.settings import EngineSettings, Sampling, sends_whole_tensors
from megaflow.errors import RunError
from megaflow.roles.generation import Generation, response_columns, responses_to
from megaflow.roles.generator import Generator
from megaflow.roles.megatron import TrainedRole
from megaflow.roles.role import Deployment, Metrics, Role
from megaflow.roles.rollout_worker import RolloutWorker
from megaflow.roles.sync import WeightSync
from megaflow.tracking.console import say
from megaflow.weights.layout import RolloutLayout
from megaflow.weights.plan import Plan


class Rollout(Role):
    """Unless it reads the model's files itself, it serves only after a whole `load_weights`."""

    def __init__(self, deployment: Deployment, settings: EngineSettings) -> None:
        config = settings.config
        tp = config.tensor_model_parallel_size
        super().__init__("rollout", RolloutWorker, deployment, span=tp)
        self.layout = RolloutLayout(self.pool.size, tp, config.expert_parallel_size, sends_whole_tensors(config))
        self.settings = replace(settings, replicas=self.layout.replicas)
        leaders = [place.index for place in self.group.places if place.first_rank % tp == 0]
        self.group.replicas = Replicas([place.first_rank // tp for place in self.group.places], leaders)
        self.generator = Generator(self.group, config.max_num_seqs)
        self._source: TrainedRole | None = None
        self._sync: WeightSync | None = None
        self._has_weights = settings.reads_weights
        # Versions of the source's weights: the last that was sent, and the oldest that this step may sample with.
        self.sent_version = 0
        self._least_version = 0

        def start() -> None:
            self.group.wait_until_up()
            urls = self.group.call(RolloutWorker.open_rendezvous, leaders).result()
            if settings.device_type == "cuda":
                say("SGLang is compiling kernels and capturing graphs; on a node's first run, that takes minutes")
            self.group.call(RolloutWorker.start, self.settings, [urls[leader] for leader in leaders]).result()
            if settings.device_type == "cuda":
                self.group.call(RolloutWorker.warm_up).result()

        self.started = self.submit("start", Residence.ALL, start)

    @property
    def is_up_to_date(self) -> bool:
        """Say whether a sync has followed the source's last update."""
        return self._source is None or self.sent_version == self._source.version

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self._least_version = self._source.version if self._source else 0

    def reside(self, residence: Residence) -> None:
        if self.settings.config.free_cache_engine:
            self._has_weights &= residence >= Residence.WEIGHTS
            self.group.call(RolloutWorker.reside, residence >= Residence.WEIGHTS, residence is Residence.ALL).result()

    def generate(self, batch: Batch, sampling: Sampling, occasion: object, phase: str = "gen") -> Generation:
        """Return the batch with a response to each row. Seeds come from the row and the `occasion`, such as a step."""
        batch = self.with_seeds(batch, occasion)
        generation = Generation(batch)
        version_columns = self.version_check()

        def columns(responses: list[Response]) -> Batch:
            return response_columns(responses).join(version_columns([each.weights_version for each in responses]))

        def generate() -> Batch:
            parts: list[list[int]] = [[]]
            pieces = [columns([])]  # so that a batch without rows has the columns too
            for rows, responses in responses_to(batch, sampling, self.generator, self.layout.replicas):
                parts.append(rows)
                pieces.append(columns(responses))
                generation.add(rows, pieces[-1])
            return batch.join(Batch.merge(pieces, parts))

        self.serve(phase, generate).add_done_callback(generation.end_with)
        return generation

    def with_seeds(self, batch: Batch, occasion: object) -> Batch:
        samples = zip(batch["row"].tolist(), batch["sample"].tolist(), strict=True)
        return batch.join(seed=torch.tensor([seed_of(self.settings.seed, occasion, *sample) for sample in samples]))

    def version_check(self) -> Callable[[list[int]], Batch | None]:
        """Return a function that holds the versions of rows that are asked for now to this step's limit."""
        return partial(self._version_columns, self.step, self._least_version)

    def use_tokenizer(self, tokenizer: Any) -> Future[Any]:
        """Give the replicas the tokenizer, without which they pass over stop strings."""
        return self.submit(
            "start", Residence.ALL, lambda: self.group.call(RolloutWorker.use_tokenizer, tokenizer).result()
        )

    def log_probs(self, batch: Batch) -> Future[Batch]:
        """Return the log-probs of the given responses' tokens, at no temperature, as `rollout_log_probs`."""
        return self.serve("gen", lambda: self.group.call(RolloutWorker.log_probs, batch).result())

    def load_weights(self, source: TrainedRole) -> Future[Metrics]:
        """Reshard the source's weights into every replica, and flush their prefix caches."""
        assert self._source in (None, source), "a rollout serves one model"
        self._source = source
        version = self.sent_version = source.version

        def sync() -> Metrics:
            self._has_weights = False
            if self._sync is None:
                megabytes = self.settings.config.checkpoint_engine.update_weights_bucket_megabytes
                bucket = int(megabytes * 2**20) // self.deployment.dtype.itemsize
                plan = Plan(source.model.spec, source.layout, self.layout, source.pool is self.pool, bucket)
                self._sync = WeightSync(source, self.group, plan)
            metrics = self._sync.run(version)
            self._has_weights = True
            return metrics

        return self.deployment.pools.submit(
            "update_weights", {source: Residence.WEIGHTS, self: Residence.WEIGHTS}, sync
        )

    def _version_columns(self, step: int, least_version: int, versions: list[int]) -> Batch | None:
        """Check the version that the engines report, and give it to the flow as the step that made those weights."""
        if self._source is None:
            return None
        update_steps = self._source.update_steps
        oldest = min(versions, default=least_version)
        if oldest < least_version:
            raise RunError(
                f"step {step}: the engines have stale weights, without an update of step {update_steps[oldest + 1]}. "
                "A flow has to call run.rollout.load_weights(run.actor) between a step's updates and the next sampling"
            )
        return Batch(weights_version=torch.tensor([update_steps[version] for version in versions], dtype=torch.long))

    def serve(self, phase: str, work: Callable[[], Batch]) -> Future[Batch]:
        """Queue work that needs the engines, with their weights and their cache."""
        was_released = self.settings.config.free_cache_engine and self.pool.residences[self] is Residence.NONE
        reload = self.load_weights(self._source) if was_released and self._source else None

        def serve() -> Batch:
            if reload is not None:
                reload.result()
            if not self._has_weights:
                raise RunError("the rollout engines serve nothing until a whole weight sync has succeeded")
            return work()

        return self.submit(phase, Residence.ALL, serve)
