"""Connect to the Ray cluster in RAY_ADDRESS, or start a private one that lasts as long as the run."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants

from megaflow.errors import UserError

# A Unix socket's path has at most 107 bytes, of which Ray takes about 65 and our folder's name 12.
_LONGEST_TEMP_FOLDER = 28
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray reads it only once
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def is_embedded() -> bool:
    return not os.environ.get("RAY_ADDRESS")


@contextmanager
def ray_session() -> Iterator[dict[str, str]]:
    """Yields the environment variables that workers need in this session."""
    if ray.is_initialized():  # the caller's own session
        yield {}
    elif is_embedded():
        with _embedded() as environment:
            yield environment
    else:
        try:
            ray.init(**_QUIET)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"cannot reach Ray at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}") from None
        try:
            yield {}
        finally:
            ray.shutdown()


@contextmanager
def _embedded() -> Iterator[dict[str, str]]:
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER else "/tmp"
    earlier = set(psutil.Process().children())
    with tempfile.TemporaryDirectory(prefix="mf-", dir=parent, ignore_cleanup_errors=True) as scratch:
        try:
            with private_environment(Path(scratch)):
                ray.init("local", include_dashboard=False, _temp_dir=scratch, **_QUIET)
            yield {"HOME": str(Path.home())}  # where their kernel caches are
        finally:
            started = [child for child in psutil.Process().children() if child not in earlier]
            with suppress(psutil.NoSuchProcess):
                started += [descendant for child in started for descendant in child.children(recursive=True)]
            ray.shutdown()
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def private_environment(scratch: Path) -> Iterator[None]:
    """Ray nodes started inside this keep to loopback, and keep their files in `scratch`."""
    # Ray asks the clouds' metadata services where it runs, unless this file is in its home folder.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Otherwise it finds its own address by way of a public DNS server.
    ray_constants.ENABLE_RAY_CLUSTER = False
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_worker_niceness": "0",
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    with patch.dict(os.environ, environment):
        yield
