"""How much of this machine's memory a run may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def host_memory() -> int:
    """Return the machine's bytes, or the lowest limit of a cgroup around this process, as Slurm and Docker set."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # a cgroup may be hidden, or say "max"
            limits.append(int(file.read_text()))
    return int(min(limits))


def _limit_files() -> Iterator[Path]:
    memberships = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []
    for line in memberships:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in group, *group.parents:
            if not controllers:  # version 2
                yield _CGROUPS / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / level / "memory.limit_in_bytes"
