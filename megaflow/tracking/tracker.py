"""Sends a run's metrics and samples wherever the config asks."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from megaflow.batch import Batch
from megaflow.config.schema import Config
from megaflow.errors import RunError, UserError
from megaflow.tracking.console import Console, notice
from megaflow.tracking.folder import RunFolder, for_json, write_samples
from megaflow.tracking.outlets import OUTLETS, Outlet
from megaflow.tracking.rollouts import RolloutWriter, few_groups, training_records
from megaflow.tracking.step_files import ROLLOUT_DIR, VALIDATION_DIR, StepFiles
from megaflow.tracking.symptoms import Symptoms


class Tracker:
    def __init__(self, config: Config, folder: RunFolder, tokenizer: Any, closing: ExitStack) -> None:
        trainer = config.trainer
        self._folder = folder
        self._tokenizer = tokenizer
        self._symptoms = Symptoms(trains_on_reward=not config.distillation.replaces_task)
        self._console = Console(trainer.total_training_steps or 0) if "console" in trainer.logger else None
        self._files = StepFiles(trainer, folder.path)
        for key, path in self._files.folders.items():
            try:
                path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"cannot make {key}={path}: {error.strerror}") from None
        self._rollouts = RolloutWriter(self._files) if trainer.rollout_data_dir else None
        closing.callback(self._keep_failed_step)
        self._outlets: list[Outlet] = []
        for name in (name for name in OUTLETS if name in trainer.logger):
            self._outlets.append(OUTLETS[name](folder.path, config, folder.history()))
            closing.callback(self._outlets[-1].close)

    def resume(self, history: list[dict[str, Any]]) -> None:
        """Go on from the metrics that the run has logged before this start."""
        if self._console:
            self._console.resume(history)

    def show_step(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._console:
            self._console.step(step, metrics)
        for line in self._symptoms.warnings(step, metrics):
            notice(f"step {step}: {line}")

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        self._folder.log(step, metrics)
        for outlet in self._outlets:
            outlet.log(step, for_json(metrics))

    def validation(self, step: int, metrics: Mapping[str, float], samples: list[dict[str, Any]]) -> None:
        if samples:
            self._folder.save_samples(f"val_{step}", samples)
            if VALIDATION_DIR in self._files.folders:
                self._files.write(VALIDATION_DIR, f"{step}.jsonl", partial(write_samples, samples=samples))
        if self._console:
            self._console.validation(step, metrics, samples)

    def sampled(self, step: int, batch: Batch, scores: Future[Batch] | None) -> None:
        if self._rollouts:
            self._rollouts.keep(step, batch, scores)

    def training_samples(self, step: int, batch: Batch) -> None:
        """Save a step's samples. The run folder keeps a few of the latest step's groups, for the report."""
        self._folder.save_samples("train_latest", training_records(step, few_groups(batch), self._tokenizer))
        if self._rollouts:
            self._rollouts.add_results(batch)
            records = training_records(step, batch, self._tokenizer)
            self._files.write(ROLLOUT_DIR, f"{step}.jsonl", partial(write_samples, samples=records))

    def end_step(self) -> None:
        if self._rollouts:
            self._rollouts.flush()

    def _keep_failed_step(self) -> None:
        """Write the rollouts that are most worth having. A failure in that must not hide the step's own."""
        try:
            self.end_step()
        except RunError as error:
            notice(str(error))
