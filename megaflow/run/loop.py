"""What every flow shares: its roles, and a loop of steps with resuming, validation, logging and saving behind it."""

import random
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from megaflow.algorithms.losses import LOGPROB_GAP
from megaflow.batch import Batch
from megaflow.checkpoint.carried import load_carried
from megaflow.checkpoint.store import Checkpoint, Store
from megaflow.data.sampler import Sampler
from megaflow.errors import RunError, UserError
from megaflow.preflight.setup import Setup
from megaflow.roles.actor_critic import Actor, Critic
from megaflow.roles.megatron import MegatronRole, TrainedRole
from megaflow.roles.mixed_rewards import WithCost
from megaflow.roles.reward import Reward
from megaflow.roles.role import Deployment, Metrics, Role, results
from megaflow.roles.rollout import Rollout
from megaflow.run.resume import retention
from megaflow.run.roles import start_roles
from megaflow.run.saving import Save
from megaflow.run.signals import warn_before_time_runs_out
from megaflow.run.validation import validate
from megaflow.tracking.console import duration, notice, say
from megaflow.tracking.folder import RunFolder, for_json
from megaflow.tracking.summary import speed, summary
from megaflow.tracking.tracker import Tracker

type Validator = Callable[[Batch], Mapping[str, float] | Future[Metrics]]


class Run:
    def __init__(
        self,
        setup: Setup,
        folder: RunFolder,
        deployment: Deployment,
        resumed: Checkpoint | None,
        should_stop: Callable[[], bool],
    ) -> None:
        """When `should_stop` holds at the end of a step, the step is saved and is the last for now."""
        self.setup, self.folder, self._deployment, self._should_stop = setup, folder, deployment, should_stop
        self.is_stopped, self._closing = False, ExitStack()
        self.config = config = setup.config
        assert config.trainer.total_training_steps
        self.step, self.total_steps = 0, config.trainer.total_training_steps
        self.state: dict[str, Any] = {}  # the flow's own, as JSON values: it is saved and restored with each checkpoint
        self._sampler = Sampler(
            len(setup.train), config.data.train_batch_size, config.trainer.seed, config.data.shuffle
        )
        self._metrics: Metrics = {}
        self._pending_save: Save | None = None
        self._longest_save_s = 0.0
        self._logged_at_end: list[Future[Metrics]] = []
        # The next step's responses and their scores, if they are sampled ahead. Checkpoints keep the responses.
        self.ahead: tuple[Future[Batch], Future[Batch] | None] | None = None
        self.carried = load_carried(resumed.folder) if resumed else None
        if resumed:
            self.step, self.state, position = resumed.step, resumed.manifest["flow"], resumed.manifest["data"]
            self._sampler.restore(position)
            if position["rows"] != len(setup.train):
                notice(
                    f"the training data had {position['rows']} rows and now has {len(setup.train)}, so its order is new"
                )
        self.synced_step = self.step  # the last one whose weights the rollout was sent
        began = time.perf_counter()
        try:
            self._tracker = Tracker(config, folder, setup.tokenizer, self._closing)
            self._by_name = start_roles(setup, deployment, resumed, self._closing)
        except BaseException:
            self.close()
            raise
        self.roles: list[Role] = [self._by_name[name] for name in setup.roles]
        self.actor: Actor = self._by_name["actor"]
        self.critic: Critic | None = self._by_name.get("critic")
        self.reference: MegatronRole | None = self._by_name.get("ref")
        self._trained = [role for role in self.roles if isinstance(role, TrainedRole)]
        say(f"ready in {duration(time.perf_counter() - began)}")

    def close(self) -> None:
        with self._closing:
            if self._pending_save:
                self._pending_save.abandon(at_once=isinstance(sys.exception(), KeyboardInterrupt))

    def finish_saving(self) -> None:
        """Wait for the checkpoint that is being written, if there is one."""
        if self._pending_save:
            self._pending_save.finish()
            self._longest_save_s = max(self._longest_save_s, self._pending_save.seconds)
            self._pending_save = None

    def __getitem__(self, name: str) -> Any:
        """A role, or the scorer of the section `reward` or `cost`."""
        if name not in self._by_name:
            raise UserError(f"flow={self.config.flow} asks for {name!r}, but has only {', '.join(self._by_name)}")
        return self._by_name[name]

    @property
    def rollout(self) -> Rollout:
        return self["rollout"]

    @property
    def reward(self) -> Reward:
        return self["reward"]

    def steps(self, validate: Validator | None = None) -> Iterator[Batch]:
        """Each step's rows. When the last is done, the actor is in `final/`.

        `validate` measures the validation rows. By default, responses to them are sampled and scored.
        """
        self._validator = validate
        trainer, pools = self.config.trainer, self._deployment.pools
        if self.setup.validation and trainer.val_before_train and self.step == 0:
            self._seed_driver()
            self._tracker.record(0, self._validate())
        longest_s, rollout = 0.0, self._by_name.get("rollout")
        while self.step < self.total_steps and not self.is_stopped:
            began, syncs = time.monotonic(), rollout and rollout.syncs
            self.step += 1
            self._metrics, self._logged_at_end = {}, []
            self._seed_driver()
            pools.timings.clear()
            with pools.timed("step"):
                yield self.draw()
                self.log(*self._logged_at_end)
            if rollout and rollout.syncs > syncs:
                self.synced_step = self.step
            self._metrics |= self._progress()
            self._tracker.show_step(self.step, self._metrics)
            try:
                if self._pending_save and self._pending_save.has_ended():
                    self.finish_saving()
                warn_before_time_runs_out(max(longest_s, time.monotonic() - began), self._longest_save_s)
                self._close_step()
            finally:
                self._tracker.record(self.step, self._metrics)
            longest_s = max(longest_s, time.monotonic() - began)
        if self.is_stopped:
            without = "without trainer.stop_after_step and " if self.step == trainer.stop_after_step else ""
            say(
                f"stopped after step {self.step}; to go on, run the command {without}with "
                + shlex.quote(f"trainer.default_local_dir={self.folder.path}")
            )
            return
        if not self.folder.final.exists():  # resumed from the last step's own checkpoint
            self.actor.export(self.folder.final).result()
        say(f"the trained model is in {self.folder.final}")

    def draw(self) -> Batch:
        """The next rows of the training data."""
        return self.setup.train.batch(self._sampler.draw())

    def peek(self) -> Batch:
        """The rows that the next `draw` will give."""
        return self.setup.train.batch(replace(self._sampler).draw())

    def supervised_examples(self) -> Batch | None:
        """This step's. They follow from its number, so they have no state to save."""
        if (examples := self.setup.supervised) is None:
            return None
        return examples.batch(replace(self._sampler, rows=len(examples), drawn=self.step - 1).draw())

    def log(self, *parts: Mapping[str, float] | Future[Metrics] | Batch | None) -> None:
        """Add to this step's metrics, waiting for those still being computed. A batch adds its summary."""
        results([part for part in parts if isinstance(part, Future)])
        for part in parts:
            if isinstance(part, Batch):
                self._metrics |= summary(part, self.setup.metrics)
                if "verdict" in part:
                    self._tracker.training_samples(self.step, part)
            else:
                self._metrics |= part.result() if isinstance(part, Future) else part or {}
        gap, limit = self._metrics.get(LOGPROB_GAP, 0.0), self.config.trainer.max_logprob_gap
        if limit is not None and not gap <= limit:
            self._tracker.record(self.step, self._metrics)
            raise RunError(_GAP_MESSAGE.format(step=self.step, gap=gap, limit=limit))

    def log_at_end(self, metrics: Future[Metrics]) -> None:
        """As `log`, but the step's work goes on meanwhile."""
        self._logged_at_end.append(metrics)

    def _progress(self) -> Metrics:
        devices = sum(map(sum, self.setup.placement.pools.values()))
        progress = {"training/global_step": self.step, "training/epoch": self._sampler.epoch}
        return progress | speed(self._deployment.pools.timings, self._metrics, devices)

    def _seed_driver(self) -> None:
        """Anew for each step, so that a reward function's random numbers have no state to save."""
        seed = hash((self.config.trainer.seed, self.step)) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)

    def _close_step(self) -> None:
        trainer, is_last = self.config.trainer, self.step == self.total_steps

        def is_due(every: int) -> bool:
            return every > 0 and (is_last or self.step % every == 0)

        def stops() -> bool:
            return self.step == trainer.stop_after_step or (not is_last and self._should_stop())

        saves = stops() or is_due(trainer.save_freq)
        if is_last:
            self.actor.export(self.folder.final).result()
        failure = None
        if self.setup.validation and (is_last or is_due(trainer.test_freq) or (saves and trainer.best_metric)):
            try:
                self._metrics |= self._validate()
            except (RunError, UserError) as error:  # it must not cost the training that went before it
                failure = error
        saves = saves or stops()  # a request may have come during the validation, or may come during the copying
        began = time.perf_counter()
        if saves:
            self._save()
        is_stopping = saves and stops() and not is_last
        if is_stopping or is_last or failure:
            self.finish_saving()
        self.is_stopped = is_stopping
        if saves:
            self._metrics["timing_s/save_checkpoint"] = time.perf_counter() - began
        if failure:
            raise failure

    def _save(self) -> None:
        self.finish_saving()
        facts = {
            "roles": [role.name for role in self._trained],
            "dtype": self.config.model.dtype,
            "data": self._sampler.state(),
            "flow": self.state,
            "metrics": for_json(self._metrics),
        }
        carried = self.ahead[0].result() if self.ahead else None
        store = Store(self.folder.path)
        self._pending_save = Save(store, self.step, facts, self._trained, carried, retention(self.config))

    def _validate(self) -> Metrics:
        began = time.perf_counter()
        assert self.setup.validation
        samples: list[dict[str, Any]] = []
        if self._validator:
            measured = self._validator(self.setup.validation.batch(range(len(self.setup.validation))))
            metrics = dict(measured.result() if isinstance(measured, Future) else measured)
        else:
            scorer: Any = WithCost(self.reward, self["cost"]) if "cost" in self._by_name else self.reward
            metrics, samples = validate(self.setup, self.rollout, scorer, self.step)
        self._tracker.validation(self.step, metrics, samples)
        if (best := self.config.trainer.best_metric) and best not in metrics:
            raise UserError(f"trainer.best_metric={best} is not one of the validation metrics: {', '.join(metrics)}")
        return metrics | {"timing_s/testing": time.perf_counter() - began}


_GAP_MESSAGE = """\
step {step}: SGLang's and Megatron's log-probs of the sampled tokens differ by {gap:.3g} on average, over the limit \
of {limit:g}, so the samples are not from the policy being trained. Likely causes:
  - the engine has stale weights: an update was not followed by a weight sync;
  - a setting under rollout.engine_kwargs changes the engine's numbers, such as quantization or an 8-bit cache;
  - the two engines read something in the model's config.json differently;
  - the model has diverged, and its outputs are no longer finite.
If the gap is expected, raise trainer.max_logprob_gap."""
