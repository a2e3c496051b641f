"""The run folder: the resolved config, the metrics, samples and the workers' logs."""

import fcntl
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megaflow.config.load import to_yaml
from megaflow.config.schema import Config
from megaflow.errors import UserError


class RunFolder:
    """Locked until `close`, so that two runs cannot write to one folder."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.logs, self.final = self.path / "logs", self.path / "final"
        self._metrics = self.path / "metrics.jsonl"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise UserError(f"cannot write to trainer.default_local_dir={self.path}: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UserError(f"another run is writing to {self.path}; set trainer.default_local_dir") from None

    def close(self) -> None:
        self._lock.close()

    def begin(self, config: Config) -> None:
        if self.final.exists() or self._metrics.exists():
            raise UserError(f"{self.path} already holds a run; remove it, or set trainer.default_local_dir")
        (self.path / "config.yaml").write_text(to_yaml(config), encoding="utf-8")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """JSON has no NaN, so a value that is not finite is written as null."""
        row = {"step": step} | {
            name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())
        }
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def save_samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        (self.path / "samples").mkdir(exist_ok=True)
        lines = (json.dumps(sample, ensure_ascii=False, default=str) + "\n" for sample in samples)
        (self.path / "samples" / f"val_{step}.jsonl").write_text("".join(lines), encoding="utf-8")
