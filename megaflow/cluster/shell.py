"""The Ray actor around each worker. It imports nothing heavy, so a worker's environment is set before torch loads."""

import os
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Place:
    """Where a worker runs."""

    index: int  # among its group's workers
    first_rank: int  # of its devices, among its pool's
    first_local: int  # of its devices, among its node's
    devices: int
    device_type: str
    host: str
    threads: int


@dataclass(frozen=True)
class Failure:
    """A worker's exception as text. Unpickling the exception itself could make the driver import an engine."""

    traceback: str


class Shell:
    def enter(self, environment: dict[str, str], log: Path, title: str) -> None:
        os.environ.update(environment)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        print(title, flush=True)

    def create(self, worker_class: type, place: Place) -> Failure | None:
        try:
            self.worker = worker_class(place)
        except Exception:
            return _failure()
        return None

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self.worker, method)(*arguments)
        except Exception:
            return _failure()


def _failure() -> Failure:
    traceback.print_exc()
    return Failure(traceback.format_exc().strip())
