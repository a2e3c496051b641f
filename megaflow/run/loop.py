"""What every flow shares: its roles, and a loop of steps with resuming, validation, logging and saving behind it."""

import json
import random
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from megaflow.algorithms.gap import GAP_METRICS, LOGPROB_GAP
from megaflow.batch import Batch
from megaflow.checkpoint.store import Checkpoint
from megaflow.cluster.role import Metrics, Role
from megaflow.data.order import EpochOrder
from megaflow.errors import RunError, UserError
from megaflow.experience.batches import WholeBatches
from megaflow.experience.feed import Feed
from megaflow.experience.rows import RowStream
from megaflow.experience.saved import SavedRollouts
from megaflow.experience.streaming.source import GroupStream
from megaflow.futures import results
from megaflow.preflight.identity import TRAIN_FILES
from megaflow.preflight.saved_rollouts import last_saved_step
from megaflow.preflight.setup import Setup
from megaflow.roles.actor_critic import Actor, Critic
from megaflow.roles.megatron import COMPUTED_TOKENS, BaseOfActor, MegatronRole, TrainedRole
from megaflow.roles.rollout import Player, Rollout
from megaflow.run.cluster import Cluster
from megaflow.run.profiling import Profiling
from megaflow.run.resume import Start
from megaflow.run.roles import AGENTS, start_roles
from megaflow.run.saving import Saver, StepEnd
from megaflow.run.signals import warn_before_time_runs_out
from megaflow.run.validation import Validator, validate
from megaflow.scoring.scorer import Scorer
from megaflow.tracking.console import duration, say
from megaflow.tracking.folder import RunFolder, logged_rows
from megaflow.tracking.metrics import speed, summary, verdict_metrics
from megaflow.tracking.symptoms import gap_fault
from megaflow.tracking.tracker import Tracker


class Run:
    """A flow's handle on its run. The flow does each step's work, and this does all that lies between the steps."""

    def __init__(
        self,
        setup: Setup,
        folder: RunFolder,
        cluster: Cluster,
        start: Start,
        should_stop: Callable[[], bool],
    ) -> None:
        """When `should_stop` holds at the end of a step, the step is saved and is the last for now."""
        assert setup.config.trainer.total_training_steps
        self.setup = setup
        self.config = setup.config
        self.folder = folder
        self.step = 0
        self.total_steps = setup.config.trainer.total_training_steps
        self.state: dict[str, Any] = {}  # the flow's own, as JSON values: it is saved and restored with each checkpoint
        self.is_stopped = False
        self._cluster = cluster
        self._pools = cluster.deployment.pools
        self._should_stop = should_stop
        self._closing = ExitStack()
        self._rows = RowStream(setup.inputs.train, setup.identity.data[TRAIN_FILES], self.config)
        self._metrics: Metrics = {}
        self._validator: Validator | None = None
        self._step_began: float | None = None  # None between steps
        self._has_ended_a_step = False  # since this start
        self._longest_step_s = 0.0
        self._last_end: StepEnd | None = None  # until a step has ended, and again once the run has

        began = time.perf_counter()
        try:
            self.tracker = Tracker(self.config, folder, setup.tokenizer, self._closing)
            self._by_name = start_roles(setup, cluster, self._closing)
        except BaseException:
            self.close()
            raise
        self.roles: list[Role] = [self._by_name[name] for name in setup.roles]
        self.actor: Actor = self._by_name["actor"]
        self.critic: Critic | None = self._by_name.get("critic")
        self.reference: MegatronRole | BaseOfActor | None = self._by_name.get("ref")
        self._trained = [role for role in self.roles if isinstance(role, TrainedRole)]
        self._profiling = Profiling(setup, folder.path, self._by_name)
        self._feed = self._new_feed() if "rollout" in self._by_name else None
        if self._feed:
            self._closing.callback(self._feed.source.close)
        self._saver = Saver(setup, folder, self._trained, self._feed)
        self._closing.callback(self._saver.close)
        if start.checkpoint:
            self._restore(start.checkpoint, start.keeps_samples)
        say(f"ready in {duration(time.perf_counter() - began)}")

    def __getitem__(self, name: str) -> Any:
        """Return a role, or the scorer of a section such as `reward`."""
        if name not in self._by_name:
            raise UserError(f"flow={self.config.flow} asks for {name!r}, but has only {', '.join(self._by_name)}")
        return self._by_name[name]

    @property
    def rollout(self) -> Rollout:
        return self["rollout"]

    @property
    def sampler(self) -> Player:
        """Return what samples the data's rows: the config's agents if it has any, and else the rollout itself."""
        return self._by_name.get(AGENTS) or self.rollout

    @property
    def reward(self) -> Scorer:
        return self["reward"]

    @property
    def feed(self) -> Feed:
        if self._feed is None:
            raise UserError(f"flow={self.config.flow} samples responses, so it needs ROLLOUT among its roles")
        return self._feed

    def steps(self, validate: Validator | None = None) -> Iterator[Batch]:
        """Yield each step's rows. When the last is done, the actor is in `final/`.

        `validate` measures the validation rows. By default, responses to them are sampled and scored.
        """
        if self._step_began is not None:  # the flow has left one loop, and goes on in another
            self._end_step(is_last=self.step == self.total_steps)
        self._validator = validate
        trainer = self.config.trainer
        if self.setup.inputs.validation and (trainer.val_only or (trainer.val_before_train and self.step == 0)):
            self._seed_driver()
            self.tracker.record(self.step, self._validate())
        if trainer.val_only:
            return
        while self.step < self.total_steps and not self.is_stopped:
            self._begin_step()
            yield self._feed.source.prompts_for(self.step) if self._feed else self.draw()
            self._end_step(is_last=self.step == self.total_steps)
        self._conclude()

    def can_wait_for_step(self) -> bool:
        """Say whether a signal should wait for the step. A first one may compile for minutes, with nothing to lose."""
        return self._has_ended_a_step or not self._pools.compiles.is_compiling

    def draw(self) -> Batch:
        """Return the next rows of the training data."""
        return self._rows.draw()

    def supervised_examples(self) -> Batch | None:
        """Return this step's rows of the flow's `examples_key`. They follow from the step, so they need no state."""
        examples = self.setup.inputs.supervised
        if examples is None:
            return None
        data = self.config.data
        order = EpochOrder(len(examples), data.train_batch_size, self.config.trainer.seed, data.shuffle, self.step - 1)
        return examples.batch(order.draw()).at_temperature(1)

    def log(self, *parts: Mapping[str, float] | Future[Metrics] | Batch | None) -> None:
        """Add to this step's metrics, waiting for those still being computed. A batch adds its summary."""
        results([part for part in parts if isinstance(part, Future)])
        for part in parts:
            if isinstance(part, Batch):
                self._metrics |= summary(part, self.setup.metrics)
                if part.is_scored:
                    self.tracker.training_samples(self.step, part)
            else:
                self._metrics |= part.result() if isinstance(part, Future) else part or {}
        trainer = self.config.trainer
        if fault := gap_fault(self._metrics, trainer.max_logprob_gap, are_saved=bool(trainer.rollouts_from)):
            self.tracker.record(self.step, self._metrics)
            raise RunError(f"step {self.step}: {fault}")

    def log_scores(self, section: str, scored: Batch) -> None:
        """Add the metrics of a further scorer's results, under its section's name."""
        scored = scored.by_episode()
        self.log(verdict_metrics(scored["verdict"], section), {f"{section}/score/mean": float(scored["score"].mean())})

    def finish(self) -> None:
        """End a run whose flow has returned. If the flow left its loop early, that step counts as the last."""
        if self._step_began is not None:
            self._end_step(is_last=True)
            self._conclude()
        self._saver.finish()
        if self._feed:
            self._feed.source.close()
        self._cluster.stop()

    def save_after_failure(self) -> None:
        """Keep what has been trained since the last checkpoint, if the trainer can still do that. This never raises."""
        if self._last_end:
            self._saver.rescue(self._last_end, self._longest_step_s)

    def close(self) -> None:
        self._closing.close()

    def _new_feed(self) -> Feed:
        if self.config.trainer.rollouts_from:
            return Feed(SavedRollouts(self._rows, self.actor), None)
        if self.config.algorithm.max_staleness:
            return Feed(GroupStream(self._rows, self.actor, self.sampler, self.reward), self.rollout)
        return Feed(
            WholeBatches(self._rows, self.actor, self.sampler, lambda rows: self.reward.score(rows)), self.rollout
        )

    def _begin_step(self) -> None:
        self.step += 1
        self._metrics = {}
        self._seed_driver()
        self._pools.timings.clear()
        for role in self.roles:
            if isinstance(role, MegatronRole | Rollout):
                role.begin_step(self.step)
        self._profiling.begin_step(self.step)
        self._step_began = time.monotonic()

    def _end_step(self, is_last: bool) -> None:
        began = self._step_began
        assert began is not None
        self._step_began = None
        self._has_ended_a_step = True
        self._collect_reports()
        self._rows.end_step()
        self._last_end = self._step_end()
        self.tracker.end_step()
        self._pools.timings["step"] = time.monotonic() - began
        self._longest_step_s = max(self._longest_step_s, self._pools.timings["step"])
        self._metrics |= self._progress()
        self.tracker.show_step(self.step, self._metrics)
        self._profiling.end_step(self.step)
        try:
            self._saver.check()
            warn_before_time_runs_out(max(self._longest_step_s, time.monotonic() - began), self._saver.longest_s)
            self._export_validate_and_save(is_last)
        finally:
            self.tracker.record(self.step, self._metrics)
        self._longest_step_s = max(self._longest_step_s, time.monotonic() - began)

    def _collect_reports(self) -> None:
        """Wait for the step's updates and checks, so that no failure and no gap depends on the flow's logging it."""
        reports = [report for role in self._trained for report in role.take_reports()]
        results(reports)
        for report in reports:
            if LOGPROB_GAP in report.result():
                self.log({name: value for name, value in report.result().items() if name in GAP_METRICS})
        computed = [report.result()[COMPUTED_TOKENS] for report in reports if COMPUTED_TOKENS in report.result()]
        if computed:  # a flow may update the actor more than once
            self.log({COMPUTED_TOKENS: sum(computed)})
        if self._feed:
            self.log(*self._feed.take_reports())

    def _conclude(self) -> None:
        self._last_end = None
        if self.is_stopped and self.step == last_saved_step(self.config):
            say(f"stopped after step {self.step}, the last in trainer.rollouts_from")
            return
        if self.is_stopped:
            is_as_planned = self.step == self.config.trainer.stop_after_step
            without = "without trainer.stop_after_step and " if is_as_planned else ""
            folder = shlex.quote(f"trainer.default_local_dir={self.folder.path}")
            say(f"stopped after step {self.step}; to go on, run the command {without}with {folder}")
            return
        if not self.folder.final.exists():  # resumed from the last step's own checkpoint
            self._export()
        adapter = f", and its adapter in {self.folder.adapter}" if self.actor.model.spec.lora else ""
        say(f"the trained model is in {self.folder.final}{adapter}")

    def _export(self) -> None:
        self.actor.require_progress()
        self.actor.write_model(self.folder.final, self.folder.adapter).result()

    def _progress(self) -> Metrics:
        devices = sum(map(sum, self.setup.placement.pools.values()))
        progress = {"training/global_step": self.step, "training/epoch": self._rows.epoch}
        return progress | speed(self._pools.timings, self._metrics, devices)

    def _seed_driver(self) -> None:
        """Seed anew for each step, so that a reward function's random numbers have no state to save."""
        seed = hash((self.config.trainer.seed, self.step)) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)

    def _export_validate_and_save(self, is_last: bool) -> None:
        """Do each of the three that is due at the end of this step."""
        trainer = self.config.trainer

        def is_due(every: int) -> bool:
            return every > 0 and (is_last or self.step % every == 0)

        def stops() -> bool:
            return self.step == trainer.stop_after_step or (not is_last and self._should_stop())

        saves = stops() or is_due(trainer.save_freq)
        if is_last:
            self._export()
        failure = None
        if self.setup.inputs.validation and (is_last or is_due(trainer.test_freq) or (saves and trainer.best_metric)):
            try:
                self._metrics |= self._validate()
            except (RunError, UserError) as error:  # it must not cost the training that went before it
                failure = error
        saves = saves or stops()  # a request may have come during the validation, or may come during the copying
        is_automatic = not saves and self._saver.is_due_by_clock(is_last)
        saves = saves or is_automatic
        began = time.perf_counter()
        if saves:
            assert self._last_end
            self._saver.save(self._last_end, is_automatic)
        is_stopping = saves and stops() and not is_last
        if is_stopping or is_last or failure:
            self._saver.finish()
        self.is_stopped = is_stopping
        if saves:
            self._metrics["timing_s/save_checkpoint"] = time.perf_counter() - began
        if failure:
            raise failure

    def _validate(self) -> Metrics:
        began = time.perf_counter()
        if self._feed and not self.rollout.is_up_to_date:  # a flow may sync at the start of a step, not at its end
            self.rollout.load_weights(self.actor).result()
        measure = partial(validate, self.setup, self.__getitem__, self._validator, self.step)
        metrics, samples = self.rollout.despite_losses(measure) if self._feed else measure()
        self.tracker.validation(self.step, metrics, samples)
        best = self.config.trainer.best_metric
        if best and best not in metrics:
            raise UserError(f"trainer.best_metric={best} is not one of the validation metrics: {', '.join(metrics)}")
        return metrics | {"timing_s/testing": time.perf_counter() - began}

    def _step_end(self) -> StepEnd:
        try:
            flow_state = json.loads(json.dumps(self.state))
        except (TypeError, ValueError) as error:
            raise UserError(f"checkpoints keep run.state, so it may hold only JSON values: {error}") from None
        facts = {
            "roles": [role.name for role in self._trained],
            "dtype": self.config.model.dtype,
            "weights_version": self.actor.update_steps[-1],
            "progress": {role.name: role.progress() for role in self._trained},
            "data": self._rows.state(),
            "flow": flow_state,
        }
        return StepEnd(self.step, facts, self._metrics, [role.optimizer_updates for role in self._trained])

    def _restore(self, checkpoint: Checkpoint, keeps_samples: bool) -> None:
        self.step = checkpoint.step
        self.state = checkpoint.manifest["flow"]
        self.actor.update_steps = [checkpoint.manifest.get("weights_version", checkpoint.step)]
        for role in self._trained:
            role.restore_progress(checkpoint.manifest.get("progress", {}).get(role.name, {}))
        self._rows.restore(checkpoint.manifest["data"])
        self.tracker.resume(logged_rows(checkpoint.folder.resolve().parent))
        if self._feed and keeps_samples:
            self._feed.restore(checkpoint.folder, checkpoint.step)


def sample(run: Run, prompts: Batch) -> tuple[Batch, Future[Batch] | None]:
    """Return `rollout.n` responses to each prompt, and their scores to `join`, which may still be on their way."""
    batch, scores = run.feed.sample(prompts, run.step)
    run.tracker.sampled(run.step, batch, scores)
    return batch, scores
