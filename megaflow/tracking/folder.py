"""The run folder: the resolved config, the metrics, samples and the workers' logs."""

import fcntl
import itertools
import json
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megaflow.atomic import write_atomically
from megaflow.errors import UserError
from megaflow.tracking.console import notice

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
_RESUMES_FILE = "resumed_after.txt"


def for_json(metrics: Mapping[str, float | None]) -> dict[str, float | None]:
    """Return the metrics sorted by name, with null for a value that is not finite, since JSON has no NaN."""
    return {
        name: value if value is not None and math.isfinite(value) else None for name, value in sorted(metrics.items())
    }


def logged_rows(folder: Path) -> list[dict[str, Any]]:
    """Return the rows of a run's `metrics.jsonl`, without a last line that a kill or a live run has left short."""
    path = folder / METRICS_FILE
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")[:-1] if path.exists() else []
        rows = [json.loads(line) for line in lines if line.strip()]
        if all(
            type(row["step"]) is int and all(isinstance(v, int | float | None) for v in row.values()) for row in rows
        ):
            return rows
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} has a line that megaflow did not write; mend or remove it")


def last_logged_step(folder: Path) -> int:
    return max((row["step"] for row in logged_rows(folder)), default=0)


def resumed_steps(folder: Path) -> list[int]:
    """Return the steps of the checkpoints from which the run has gone on."""
    path = folder / _RESUMES_FILE
    return [int(word) for word in path.read_bytes().split() if word.isdigit()] if path.exists() else []


def validation_files(folder: Path) -> dict[int, Path]:
    """Return the file of each validation's samples, by its step."""
    numbers = {path: path.stem.removeprefix("val_") for path in (folder / "samples").glob("val_*.jsonl")}
    return {int(number): path for path, number in numbers.items() if number.isdecimal()}


def new_replaced_folder(parent: Path) -> Path:
    """Make the next `replaced_<n>`, for files that a run would otherwise overwrite."""
    folder = next(path for n in itertools.count(1) if not (path := parent / f"replaced_{n}").exists())
    folder.mkdir()
    return folder


def write_samples(path: Path, samples: Iterable[Mapping[str, Any]]) -> None:
    lines = (json.dumps(sample, ensure_ascii=False, default=str) + "\n" for sample in samples)
    path.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")


class RunFolder:
    """A run's folder, open for writing. It is locked until `close`, so that two runs cannot write to it."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.logs = self.path / "logs"
        self.final = self.path / "final"
        self.adapter = self.path / "adapter"
        self._config = self.path / CONFIG_FILE
        self._metrics = self.path / METRICS_FILE
        self._samples = self.path / "samples"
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
        except OSError as error:  # Lustre without its flock option, for one
            notice(f"cannot lock {self.path} ({error.strerror}), so nothing keeps a second run out of it")

    def close(self) -> None:
        self._lock.close()

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | for_json(metrics)) + "\n")

    def save_samples(self, name: str, samples: Iterable[Mapping[str, Any]]) -> None:
        self._samples.mkdir(exist_ok=True)
        write_samples(self._samples / f"{name}.jsonl", samples)

    def history(self) -> list[dict[str, Any]]:
        return logged_rows(self.path)

    def last_step(self) -> int:
        return last_logged_step(self.path)

    def drop_after(self, step: int) -> None:
        """Forget the metrics and samples of steps that will be taken again."""
        if self._metrics.exists():
            write_atomically(
                self._metrics, "".join(json.dumps(row) + "\n" for row in self.history() if row["step"] <= step)
            )
        self._save_resumes([each for each in resumed_steps(self.path) if each <= step])
        (self._samples / "train_latest.jsonl").unlink(missing_ok=True)
        for validated, path in validation_files(self.path).items():
            if validated > step:
                path.unlink()

    def note_resume(self, step: int) -> None:
        self._save_resumes([*resumed_steps(self.path), step])

    def set_aside(self, paths: Iterable[Path]) -> Path:
        """Move the paths into a new folder, with copies of the config, metrics and samples that go with them."""
        aside = new_replaced_folder(self.path)
        for record in (path for path in (self._config, self._metrics, self._samples) if path.exists()):
            (shutil.copytree if record.is_dir() else shutil.copyfile)(record, aside / record.name)
        for path in paths:
            path.rename(aside / path.name)
        return aside

    def _save_resumes(self, steps: list[int]) -> None:
        if steps:
            write_atomically(self.path / _RESUMES_FILE, "".join(f"{step}\n" for step in sorted(set(steps))))
        else:
            (self.path / _RESUMES_FILE).unlink(missing_ok=True)
