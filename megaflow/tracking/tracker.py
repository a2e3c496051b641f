"""Send a run's metrics and samples to the console, the run folder, TensorBoard and Weights & Biases."""

import json
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from megaflow.atomic import write_atomically
from megaflow.batch import Batch
from megaflow.config.saved import recorded_values
from megaflow.config.schema import Config
from megaflow.errors import RunError, UserError
from megaflow.tracking.console import Console, notice
from megaflow.tracking.folder import RunFolder, for_json, write_samples
from megaflow.tracking.rollouts import (
    ROLLOUT_DIR,
    VALIDATION_DIR,
    RolloutWriter,
    StepFiles,
    few_groups,
    training_records,
)
from megaflow.tracking.symptoms import Symptoms

type Row = Mapping[str, Any]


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
        self._loggers: list[TensorBoard | WeightsAndBiases] = []
        if "tensorboard" in trainer.logger:
            self._loggers.append(TensorBoard(folder.path, folder.history()))
            closing.callback(self._loggers[-1].close)
        if "wandb" in trainer.logger:
            self._loggers.append(WeightsAndBiases(folder.path, config, folder.history()))
            closing.callback(self._loggers[-1].close)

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
        for logger in self._loggers:
            logger.log(step, for_json(metrics))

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


class TensorBoard:
    """Logs to TensorBoard. Each start writes its files anew from `history`, without the steps that a crash undid."""

    def __init__(self, folder: Path, history: Sequence[Row]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for stale in (folder / "tensorboard").glob("events.out.tfevents.*"):
            stale.unlink()
        self._writer = SummaryWriter(folder / "tensorboard")
        for row in history:
            self.log(row["step"], row)

    def log(self, step: int, metrics: Row) -> None:
        for name, value in metrics.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to W&B. It cannot take a step back, so a step that is taken again keeps the values that it had first."""

    def __init__(self, folder: Path, config: Config, history: Sequence[Row]) -> None:
        import wandb

        self._file = folder / "wandb.json"
        self._state: dict[str, Any] = {"id": secrets.token_hex(6), "step": -1}
        if self._file.exists() and any(row["step"] for row in history):
            self._state = json.loads(self._file.read_bytes())
        try:
            self._run = wandb.init(
                project=config.trainer.project_name,
                name=config.trainer.experiment_name,
                id=self._state["id"],
                resume="allow",
                dir=folder,
                config=recorded_values(config),
                # The command line may hold secrets, which the saved config does not.
                settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
            )
        except wandb.Error as error:
            raise UserError(f"cannot start W&B: {error}. Run wandb login, or set WANDB_MODE=offline") from None
        if history and self._state["step"] > history[-1]["step"]:
            notice(f"W&B has this run up to step {self._state['step']}, and gets only the steps after that")
        for row in history:
            self.log(row["step"], row)

    def log(self, step: int, metrics: Row) -> None:
        if step > self._state["step"]:
            values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
            self._run.log(values, step=step, commit=True)
            self._state["step"] = step
            write_atomically(self._file, json.dumps(self._state))

    def close(self) -> None:
        self._run.finish()
