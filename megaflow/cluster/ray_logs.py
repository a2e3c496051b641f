"""Keep a node's Ray logs in the run folder after a failure. Ray's own folder goes away with the node.

A run leaves a request beside the logs when it starts, and takes it back when it ends well. After a failure the driver
has each node grant it. If the driver or the node's Ray has died, the keeper of a node of our own does so as it ends.
"""

import os
from contextlib import suppress
from pathlib import Path

from megaflow.config.secrets import scrubbed

_REQUEST = ".megaflow-request"
_MOST_BYTES = 4 << 20  # of each file's end
_OF_RAY = "raylet.*", "gcs_server.*", "*agent*.log", "*agent*.err", "python-core-*.log", "debug_state*.txt"


def request_copy(logs: Path, job: str, target: Path) -> None:
    (logs / f"{job}{_REQUEST}").write_bytes(os.fsencode(target))


def withdraw_request(logs: Path, job: str) -> None:
    (logs / f"{job}{_REQUEST}").unlink(missing_ok=True)


def grant_requests(logs: Path, job: str = "*") -> None:
    """Copy what Ray has written since each request. The output of other jobs' workers is theirs, and stays."""
    for request in logs.glob(f"{job}{_REQUEST}"):
        with suppress(OSError):  # the run has failed already, perhaps of a full disk
            target = Path(os.fsdecode(request.read_bytes()))
            since = request.stat().st_mtime
            request.unlink()
            target.mkdir(parents=True, exist_ok=True)
            for pattern in *_OF_RAY, f"worker-*-{request.name.removesuffix(_REQUEST)}-*":
                for log in logs.glob(pattern):
                    is_of_node = not log.name.startswith("python-core-")
                    if log.stat().st_size and (is_of_node or log.stat().st_mtime >= since):
                        _copy_end(log, target / log.name)


def _copy_end(source: Path, target: Path) -> None:
    with source.open("rb") as log:
        log.seek(max(source.stat().st_size - _MOST_BYTES, 0))
        text = log.read().decode(errors="replace")
    target.write_text(scrubbed(text), encoding="utf-8")
