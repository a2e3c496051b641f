"""The Ray actor around each worker. It imports nothing heavy, so a worker's environment is set before torch loads."""

import importlib
import os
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


class Shell:
    def enter(self, environment: dict[str, str], log: Path, modules: tuple[str, ...]) -> None:
        os.environ.update(environment)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        for module in modules:
            importlib.import_module(module)

    def create(self, worker_class: type, place: Place) -> None:
        self.worker = worker_class(place)

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self.worker, method)(*arguments)
