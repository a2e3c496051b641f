"""The Ray actor around each worker. It imports nothing heavy, so a worker's environment is set before torch loads."""

import faulthandler
import os
import resource
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from megaflow.cluster.network import interface_with
from megaflow.cluster.node import OTHER_GPU_VARIABLES
from megaflow.config.secrets import scrubbed
from megaflow.errors import UserError

SHOW_STACKS = signal.SIGUSR2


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
    tier: int = 0  # among its group's workers on the same devices


@dataclass(frozen=True)
class WorkerFailure:
    """A worker's exception as text. Unpickling the exception itself could make the driver import an engine."""

    traceback: str
    time: float = field(default_factory=time.time)


class Shell:
    def enter(self, environment: dict[str, str], log: Path, title: str) -> int:
        """Set up this process for its worker, and return its id."""
        os.environ.update(environment)
        for name in OTHER_GPU_VARIABLES:
            os.environ.pop(name, None)
        # InfiniBand pins NCCL's buffers, and Slurm hands a job the login node's low limit on that.
        most_locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most_locked, most_locked))
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        print(title, flush=True)
        faulthandler.register(SHOW_STACKS, 2)
        # Starting this, as SGLang would, unblocks the SIGTERM that our nodes hold back so that a run can save.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        return os.getpid()

    def create(self, worker_class: type, place: Place) -> WorkerFailure | None:
        try:
            if interface := interface_with(place.host):  # gloo would go by the host's name, which may mean loopback
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            self.worker = worker_class(place)
        except UserError as error:  # the host lacks something, and the message says what
            traceback.print_exc()
            return WorkerFailure(str(error))
        except Exception:
            return _failure()
        return None

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self.worker, method)(*arguments)
        except Exception:
            return _failure()


def _failure() -> WorkerFailure:
    text = scrubbed(traceback.format_exc().strip())
    print(text, file=sys.stderr, flush=True)
    return WorkerFailure(text)
