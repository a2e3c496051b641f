"""The rollout role: SGLang replicas that serve the actor's weights."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from megaflow.batch import Batch, Ragged
from megaflow.cluster.pools import Residence
from megaflow.engines.sglang.messages import Request, Response, seed_of
from megaflow.engines.sglang.settings import EngineSettings, Sampling, sends_whole_tensors
from megaflow.errors import RunError
from megaflow.rewards.scoring import Cohort
from megaflow.roles.actor_critic import Actor
from megaflow.roles.fleet import Fleet
from megaflow.roles.futures import gathered, then
from megaflow.roles.generation import Generation, PastLengths, response_columns, responses_to
from megaflow.roles.generator import NoReplicaLeft
from megaflow.roles.megatron import TrainedRole
from megaflow.roles.role import Deployment, Metrics, Role, finished
from megaflow.roles.rollout_worker import RolloutWorker
from megaflow.roles.sampler_check import check_paths
from megaflow.roles.sync import WeightSync
from megaflow.tracking.profiler import ProfileOrder
from megaflow.weights.layout import RolloutLayout

_MOST_RECOVERIES = 2


class Rollout(Role):
    """Unless it reads the model's files itself, it serves only after a whole `load_weights`."""

    def __init__(self, deployment: Deployment, settings: EngineSettings) -> None:
        config = settings.config
        super().__init__("rollout", RolloutWorker, deployment, config.replica_size, config.replicas_per_device)
        self.layout = RolloutLayout.of(config, self.pool.size, sends_whole_tensors(config))
        self.settings = replace(settings, replicas=config.replicas_on(self.pool.size))
        self.fleet = Fleet(self.group, self.settings, self.has_own_pool)
        self.generator = self.fleet.generator
        self.after_sync: Callable[[], None] = lambda: None
        self._past = PastLengths()
        self._source: TrainedRole | None = None
        self._sync: WeightSync | None = None
        self._synced_replicas: list[int] | None = None  # the fleet's own list, for which `_sync` was connected
        self._has_weights = settings.reads_weights
        # Versions of the source's weights: the last that was sent, the last that has arrived, and the oldest that this
        # step may sample with.
        self.sent_version = 0
        self.served_version = 0
        self._least_version = 0
        self.started = self.submit("start", Residence.ALL, self.fleet.start)

    @property
    def is_up_to_date(self) -> bool:
        """Say whether a sync has followed the source's last update."""
        return self._source is None or self.sent_version == self._source.version

    @property
    def _has_released_its_weights(self) -> bool:
        return bool(self.settings.config.free_cache_engine) and self.pool.residences[self] is Residence.NONE

    @property
    def has_room(self) -> bool:
        """Say whether a group that begins now would be sampled at once."""
        return not self.generator.has_waiting

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self._least_version = self._source.version if self._source else 0

    def reside(self, residence: Residence) -> None:
        if residence < Residence.ALL:
            self._pause()
        if self.settings.config.free_cache_engine:
            self._has_weights &= residence >= Residence.WEIGHTS
            self.fleet.call(RolloutWorker.reside, residence >= Residence.WEIGHTS, residence is Residence.ALL)

    def submit[Result](self, phase: str, need: Residence, work: Callable[[], Result]) -> Future[Result]:
        """Queue work that does not count the pool as busy. It mostly waits, and the generator times the sampling."""
        return self.deployment.pools.submit(phase, {self: need}, work)

    def stop(self) -> Future[object]:
        def stop() -> None:
            self.generator.pause()
            self.fleet.call(RolloutWorker.stop)

        return self.pool.queue.submit(stop)

    def begin_profile(self, order: ProfileOrder) -> Future[Any]:
        return self.pool.queue.submit(self.fleet.call, RolloutWorker.begin_profile, order)

    def end_profile(self) -> Future[Any]:
        return self.pool.queue.submit(self.fleet.call, RolloutWorker.end_profile)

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
            for rows, responses in responses_to(batch, sampling, self.generator, self.settings.replicas, self._past):
                parts.append(rows)
                pieces.append(columns(responses))
                generation.add(rows, pieces[-1])
            return batch.join(Batch.merge(pieces, parts))

        self.serve(phase, generate).add_done_callback(generation.end_with)
        return generation

    def begin_group(self, group: Batch, sampling: Sampling, occasion: object, cohort: Cohort) -> Future[Batch]:
        """Sample as `generate` does, but whenever the engines run, and with the step of each token's weights."""
        group = self.with_seeds(group, occasion)
        prompts = zip(group["prompts"].rows(), group["seed"].tolist(), strict=True)
        futures = self.generator.submit([[Request(prompt.numpy(), sampling, seed) for prompt, seed in prompts]])

        def with_responses(responses: list[Response]) -> Batch:
            versions = self.token_version_columns([response.token_versions() for response in responses])
            return group.join(response_columns(responses), versions)

        return then(gathered(futures), with_responses)

    def token_version_columns(self, rows: list[np.ndarray]) -> Batch:
        """Give the engines' versions to the flow as the steps that made those weights: each token's, and the oldest."""
        assert self._source
        update_steps = np.array(self._source.update_steps, np.int32)
        steps = update_steps[np.concatenate([np.empty(0, np.int32), *rows])]
        return Batch(
            token_versions=Ragged(torch.from_numpy(steps), [len(row) for row in rows]),
            weights_version=torch.tensor([update_steps[row.min()] for row in rows], dtype=torch.long),
        )

    def with_seeds(self, batch: Batch, occasion: object) -> Batch:
        samples = zip(batch["row"].tolist(), batch["sample"].tolist(), strict=True)
        return batch.join(seed=torch.tensor([seed_of(self.settings.seed, occasion, *sample) for sample in samples]))

    def version_check(self) -> Callable[[list[int]], Batch | None]:
        """Return a function that holds the versions of rows that are asked for now to this step's limit."""
        return partial(self._version_columns, self.step, self._least_version)

    def use_tokenizer(self, tokenizer: Any) -> Future[Any]:
        """Give the replicas the tokenizer, without which they pass over stop strings."""
        return self.submit("start", Residence.ALL, partial(self.fleet.use_tokenizer, tokenizer))

    def check_paths(self, limit: float, actor: Actor | None = None) -> None:
        """Raise unless each of SGLang's paths gives the actor's log-probs, or without one those of the others."""
        probes = self.serve("start", lambda: self.group.call(RolloutWorker.probe).result()).result()
        if actor is None:
            check_paths(self.name, probes, limit)
            return
        check_paths(self.name, probes, limit, lambda rows: actor.log_probs_for_gap(rows).result()["old_log_probs"])
        if self._has_released_its_weights:  # to make room for the actor's pass
            self.load_weights(actor).result()

    def check_routes(self) -> Future[Any]:
        """Fail unless every replica returns its tokens' experts."""
        return self.serve("start", lambda: self.group.call(RolloutWorker.check_routes).result())

    def log_probs(self, batch: Batch) -> Future[Batch]:
        """Return the log-probs of the given responses' tokens, at no temperature, as `rollout_log_probs`."""
        workers = self.group.only(self.generator.serving)
        return self.serve("gen", lambda: workers.call(RolloutWorker.log_probs, batch).result())

    def load_weights(self, source: TrainedRole) -> Future[Metrics]:
        """Reshard the source's weights into every replica, and flush their prefix caches."""
        assert self._source in (None, source), "a rollout serves one model"
        self._source = source
        version = self.sent_version = source.version
        replacing = self._replace_lost() if self.fleet.needs_the_pool else finished(None)

        def sync() -> Metrics:
            replacing.result()
            self._has_weights = False
            self.fleet.take_in_replacements()
            self._pause()
            replicas = self.fleet.up
            metrics = self._sync_to(source, replicas).run(version) if replicas else {}
            for replica in replicas:
                self.generator.restore(replica)
            self._has_weights = True
            self.served_version = version
            if self.has_own_pool:
                self._resume()
            self.after_sync()
            return metrics

        return self.deployment.pools.submit(
            "update_weights", {source: Residence.WEIGHTS, self: Residence.WEIGHTS}, sync
        )

    def despite_losses[Result](self, work: Callable[[], Result]) -> Result:
        """Do work that waits for responses. If every replica is lost, do it again once their replacements serve."""
        for _ in range(_MOST_RECOVERIES):
            try:
                return work()
            except NoReplicaLeft:
                assert self._source
                self._replace_lost().result()
                self.load_weights(self._source).result()
        return work()

    def _replace_lost(self) -> Future[None]:
        return self.submit("start", Residence.ALL, self.fleet.wait_for_replacements)

    def _sync_to(self, source: TrainedRole, replicas: list[int]) -> WeightSync:
        """Return the sync to the replicas that are up. It is connected anew whenever one has left or joined."""
        if self._sync is None or replicas is not self._synced_replicas:
            megabytes = self.settings.config.checkpoint_engine.update_weights_bucket_megabytes
            bucket = int(megabytes * 2**20) // self.deployment.dtype.itemsize
            self._sync = WeightSync(source, self.group, self.layout, replicas, source.pool is self.pool, bucket)
            self._synced_replicas = replicas
        return self._sync

    def _pause(self) -> None:
        if self.settings.samples_ahead:
            self.generator.pause()
            self.fleet.call(RolloutWorker.pause)

    def _resume(self) -> None:
        if self.generator.paused.is_running:
            self.fleet.call(RolloutWorker.resume)
            self.generator.resume()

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

    def serve[Result](self, phase: str, work: Callable[[], Result]) -> Future[Result]:
        """Queue work that needs the engines, with their weights and their cache."""
        reload = self.load_weights(self._source) if self._has_released_its_weights and self._source else None

        def serve() -> Result:
            if reload is not None:
                reload.result()
            if not self._has_weights:
                raise RunError("the rollout engines serve nothing until a whole weight sync has succeeded")
            self._resume()
            return work()

        return self.submit(phase, Residence.ALL, serve)
