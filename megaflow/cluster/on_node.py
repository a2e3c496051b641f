"""What the driver asks of a node itself, as opposed to a worker on it."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from megaflow.cluster.host_memory import host_memory
from megaflow.cluster.shell import SHOW_STACKS
from megaflow.internals.ray import logs_of_this_node

_APPEARS_WITHIN_S = 15


def describe() -> tuple[str, int, int]:
    """Return the GPUs' names, the number of cores and the bytes of memory.

    Run it as a task that takes a bundle's GPUs, so that Ray names them as the site's CUDA_VISIBLE_DEVICES does.
    """
    gpus = ",".join(ray.get_runtime_context().get_accelerator_ids()["GPU"])
    return gpus, len(os.sched_getaffinity(0)), host_memory()


def sees(path: Path) -> bool:
    """Say whether this node sees a path. A network file system may take a moment to show a new file."""
    deadline = time.monotonic() + _APPEARS_WITHIN_S
    while not os.path.exists(path) and time.monotonic() < deadline:
        with suppress(OSError):
            os.listdir(path.parent)  # makes NFS ask its server again
        time.sleep(0.5)
    return os.path.exists(path)


def with_rays_logs(action: Callable[..., None], *arguments: Any) -> None:
    """Call a function of `ray_logs` with this node's folder and this job's id."""
    action(logs_of_this_node(), ray.get_runtime_context().get_job_id(), *arguments)


class Inspector:
    def in_state(self, pid: int, state: str) -> list[str]:
        """Return which of a worker's processes, such as SGLang's schedulers, are in one of psutil's states."""
        found = []
        with suppress(psutil.NoSuchProcess):
            worker = psutil.Process(pid)
            for process in worker, *worker.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if process.status() == state:
                        found.append(f"{process.pid} ({process.name()})")
        return found

    def show_stacks(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, SHOW_STACKS)
            time.sleep(0.5)  # for it to write them
