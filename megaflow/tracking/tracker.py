"""Sends a run's metrics and samples wherever the config asks."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megaflow.batch import Batch
from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.tracking.console import Console, notice
from megaflow.tracking.folder import RunFolder, for_json, write_samples
from megaflow.tracking.outlets import OUTLETS, Outlet
from megaflow.tracking.rollouts import RolloutWriter
from megaflow.tracking.samples import few_groups, training_records
from megaflow.tracking.symptoms import Symptoms


class Tracker:
    def __init__(self, config: Config, folder: RunFolder, tokenizer: Any, closing: ExitStack) -> None:
        trainer = self._trainer = config.trainer
        self._folder = folder
        self._tokenizer = tokenizer
        self._symptoms = Symptoms(trains_on_reward=not config.distillation.replaces_task)
        self._console = Console(trainer.total_training_steps or 0) if "console" in trainer.logger else None
        for key, path in {"rollout": trainer.rollout_data_dir, "validation": trainer.validation_data_dir}.items():
            try:
                Path(path or ".").expanduser().mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"cannot make trainer.{key}_data_dir={path}: {error.strerror}") from None
        self._rollouts = (
            RolloutWriter(Path(trainer.rollout_data_dir).expanduser()) if trainer.rollout_data_dir else None
        )
        closing.callback(self.end_step)  # the rollouts of a step that failed are the ones most worth having
        self._outlets: list[Outlet] = []
        for name in (name for name in OUTLETS if name in trainer.logger):
            self._outlets.append(OUTLETS[name](folder.path, config, folder.history()))
            closing.callback(self._outlets[-1].close)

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
            if self._trainer.validation_data_dir:
                write_samples(Path(self._trainer.validation_data_dir, f"{step}.jsonl").expanduser(), samples)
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
        if self._trainer.rollout_data_dir:
            path = Path(self._trainer.rollout_data_dir, f"{step}.jsonl").expanduser()
            write_samples(path, training_records(step, batch, self._tokenizer))

    def end_step(self) -> None:
        if self._rollouts:
            self._rollouts.flush()
