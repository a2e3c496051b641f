"""A run folder as the report reads it. The run may still be writing."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from megaflow.config.saved import saved_values
from megaflow.errors import UserError
from megaflow.tracking.folder import CONFIG_FILE, METRICS_FILE, logged_rows, resumed_steps


@dataclass(frozen=True)
class LoggedRun:
    name: str
    folder: Path
    rows: list[dict[str, Any]]
    resumed_after: list[int]  # the steps of the checkpoints that it went on from
    config_text: str

    @cached_property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name, value in row.items() if value is not None))

    @cached_property
    def timed_rows(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if row.get("timing_s/step")]

    def latest(self) -> dict[str, float]:
        return {name: value for row in self.rows for name, value in row.items() if value is not None}

    def settings(self) -> dict[str, Any]:
        """Return the values of the saved config, by their dotted keys."""
        try:
            return saved_values(self.config_text)
        except yaml.YAMLError:
            raise UserError(f"{self.folder / CONFIG_FILE} is not the YAML that megaflow wrote; mend it") from None

    def samples(self, name: str) -> list[dict[str, Any]]:
        path = self.folder / "samples" / f"{name}.jsonl"
        # Split at line feeds alone: model text may hold other line separators. A live run's last line may be partial.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            records = [json.loads(line) for line in lines]
            if all(isinstance(record, dict) and "step" in record for record in records):
                return records
        except ValueError:
            pass
        raise UserError(f"{path} has a line that megaflow did not write; mend or remove it")


def read_runs(folders: Sequence[Path]) -> list[LoggedRun]:
    """Read each folder once, however often it is named. A run is called by the part of its path that is its own."""
    for folder in folders:
        if not (folder / METRICS_FILE).is_file():
            has_started = (folder / CONFIG_FILE).exists()
            reason = "has logged no step yet" if has_started else f"is not a run folder: it has no {METRICS_FILE}"
            raise UserError(f"{folder} {reason}")
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    common = os.path.commonpath([path.parent for path in paths]) if len(paths) > 1 else paths[0].parent.parent
    return [_read_run(os.path.relpath(path, common), path) for path in paths]


def _read_run(name: str, folder: Path) -> LoggedRun:
    config = folder / CONFIG_FILE
    text = config.read_text(encoding="utf-8") if config.exists() else ""
    return LoggedRun(name, folder, logged_rows(folder), resumed_steps(folder), text)
