"""What every flow shares: its roles, and a loop of steps with validation, logging and export behind it."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import closing, contextmanager

from megaflow.algorithms.losses import LOGPROB_GAP
from megaflow.batch import Batch
from megaflow.cluster.group import Site
from megaflow.cluster.pools import Pools
from megaflow.cluster.session import ray_session
from megaflow.data.sampler import Sampler
from megaflow.errors import RunError
from megaflow.flows.setup import Setup
from megaflow.flows.validation import validate
from megaflow.roles.megatron import Actor, Critic, Reference
from megaflow.roles.reward import Reward
from megaflow.roles.role import Metrics, Stage
from megaflow.roles.rollout import Rollout
from megaflow.rollout.settings import nccl_environment
from megaflow.tracking.console import Console, duration, notice, say
from megaflow.tracking.folder import RunFolder


@contextmanager
def open_run(setup: Setup) -> Iterator["Run"]:
    config, placement = setup.config, setup.placement
    with closing(RunFolder(config.trainer.default_local_dir)) as folder:
        folder.begin(config)
        devices = sum(map(sum, placement.pools.values()))
        unit = "GPU(s)" if config.trainer.device == "cuda" else "CPU rank(s)"
        say(f"starting {', '.join(placement.pool_of_role)} on {devices} {unit}; the run folder is {folder.path}")
        with ray_session() as environment, closing(Pools(placement.pools, config.trainer.device)) as pools:
            if placement.pool_of_role["actor"] != placement.pool_of_role["rollout"]:
                environment = environment | nccl_environment(config.rollout)
            site = Site(config.trainer.device, environment, folder.logs)
            run = Run(setup, folder, Stage(pools, placement.pool_of_role, site, setup.engine.dtype))
            yield run
            _results([role.stop() for role in run.roles])


class Run:
    def __init__(self, setup: Setup, folder: RunFolder, stage: Stage) -> None:
        self.setup, self.folder, self._stage = setup, folder, stage
        self.config = config = setup.config
        began, models = time.perf_counter(), setup.models
        self.actor = Actor(stage, config, models["actor"])
        self.critic = Critic(stage, config, models["critic"]) if "critic" in models else None
        self.reference = Reference(stage, config, models["ref"]) if "ref" in models else None
        # Last, so that SGLang sizes its cache by what the others leave free.
        self.rollout = Rollout(stage, setup.engine)
        self.reward = Reward(setup.reward, setup.tokenizer, config.reward.truncated_score, stage.pools)
        self.roles = [role for role in (self.actor, self.critic, self.reference, self.rollout) if role]
        _results([role.started for role in self.roles])
        self.rollout.load_weights(self.actor).result()
        say(f"ready in {duration(time.perf_counter() - began)}")

        assert config.trainer.total_training_steps
        self.step, self.total_steps = 0, config.trainer.total_training_steps
        self._sampler = Sampler(
            len(setup.train), config.data.train_batch_size, config.trainer.seed, config.data.shuffle
        )
        self._console = Console(self.total_steps)
        self._metrics: Metrics = {}

    def steps(self) -> Iterator[Batch]:
        """Each step's prompts. When the loop ends, the actor is in `final/`."""
        trainer, timings = self.config.trainer, self._stage.pools.timings
        if self.setup.validation and trainer.val_before_train:
            self.folder.log(0, self._validate())
        while self.step < self.total_steps:
            self.step += 1
            timings.clear()
            self._metrics = {}
            with self._stage.pools.timed("step"):
                yield self.setup.train.batch(self._sampler.draw())
            self._metrics |= self._progress()
            self._console.step(self.step, self._metrics)
            is_due = self.step == self.total_steps or (trainer.test_freq > 0 and self.step % trainer.test_freq == 0)
            try:
                if self.setup.validation and is_due:
                    self._metrics |= self._validate()
            finally:
                self.folder.log(self.step, self._metrics)
        self.actor.export(self.folder.final).result()
        say(f"the trained model is in {self.folder.final}")

    def log(self, *parts: Mapping[str, float] | Future[Metrics] | None) -> None:
        """Add to this step's metrics, waiting for those still being computed."""
        _results([part for part in parts if isinstance(part, Future)])
        for part in parts:
            self._metrics |= part.result() if isinstance(part, Future) else part or {}
        gap, limit = self._metrics.get(LOGPROB_GAP, 0.0), self.config.trainer.max_logprob_gap
        if limit is not None and not gap <= limit:
            self.folder.log(self.step, self._metrics)
            raise RunError(_GAP_MESSAGE.format(step=self.step, gap=gap, limit=limit))

    def _progress(self) -> Metrics:
        pools, metrics = self._stage.pools, self._metrics
        for role in "actor", "critic":
            if skipped := metrics.get(f"{role}/skipped_updates"):
                notice(f"step {self.step}: the {role} skipped {skipped} update(s), because the gradient was not finite")
        seconds, devices = pools.timings["step"], sum(map(sum, self.setup.placement.pools.values()))
        return {f"timing_s/{phase}": taken for phase, taken in pools.timings.items()} | {
            "training/global_step": self.step,
            "training/epoch": self._sampler.epoch,
            "perf/time_per_step": seconds,
            "perf/throughput": metrics.get("perf/total_num_tokens", 0) / seconds / devices,
        }

    def _validate(self) -> Metrics:
        began = time.perf_counter()
        metrics, samples = validate(self.setup, self.rollout, self.reward, self.step)
        self.folder.save_samples(self.step, samples)
        self._console.validation(self.step, metrics, samples)
        return metrics | {"timing_s/testing": time.perf_counter() - began}


def _results(futures: list[Future]) -> None:
    """Wait for all, or for the first failure: what was queued behind it may never finish."""
    done, _ = wait(futures, return_when=FIRST_EXCEPTION)
    for future in futures:
        if future in done:
            future.result()


_GAP_MESSAGE = """\
step {step}: SGLang's and Megatron's log-probs of the sampled tokens differ by {gap:.3g} on average, over the limit \
of {limit:g}, so the samples are not from the policy being trained. Likely causes:
  - the engine has stale weights: an update was not followed by a weight sync;
  - a setting under rollout.engine_kwargs changes the engine's numbers, such as quantization or an 8-bit cache;
  - the two engines read something in the model's config.json differently;
  - the model has diverged, and its outputs are no longer finite.
If the gap is expected, raise trainer.max_logprob_gap."""
