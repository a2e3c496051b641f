"""Sends a run's metrics and samples wherever the config asks."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megaflow.batch import Batch
from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.tracking.console import Console, notice
from megaflow.tracking.episodes import episode_fields
from megaflow.tracking.folder import RunFolder, for_json, write_samples
from megaflow.tracking.outlets import OUTLETS, Outlet
from megaflow.tracking.symptoms import Symptoms

_KEPT_SAMPLES = 16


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

    def training_samples(self, step: int, batch: Batch) -> None:
        """Save a step's samples. The run folder keeps a few of the latest step's, for the report."""
        batch = batch.by_episode()
        few = range(0, len(batch), -(-len(batch) // _KEPT_SAMPLES))
        self._folder.save_samples("train_latest", self._records(step, batch.select(few)))
        if self._trainer.rollout_data_dir:
            write_samples(
                Path(self._trainer.rollout_data_dir, f"{step}.jsonl").expanduser(), self._records(step, batch)
            )

    def _records(self, step: int, batch: Batch) -> list[dict[str, Any]]:
        inputs = self._tokenizer.batch_decode(batch["prompts"].tolist(), skip_special_tokens=True)
        rows = zip(batch["verdict"], batch["question"], inputs, batch["text"], batch["ground_truth"], strict=True)
        records = [
            verdict | {"step": step, "question": question, "input": prompt, "output": text, "gts": truth}
            for verdict, question, prompt, text, truth in rows
        ]
        further = episode_fields(batch)
        return [record | {name: further[name][row] for name in further} for row, record in enumerate(records)]
