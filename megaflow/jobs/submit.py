"""Train through the jobs API of a running Ray cluster: ship, submit once, stream the log, and return the status."""

import asyncio
import glob
import logging
import operator
import os
import re
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from megaflow.config.keys import KEYS, with_values
from megaflow.config.recipe import RECIPES
from megaflow.config.saved import to_yaml
from megaflow.config.schema import Config
from megaflow.data.read.reasoning_gym import names_task
from megaflow.errors import RunError, UserError
from megaflow.internals.ray import job_client
from megaflow.tracking.console import notice, say

_READY_DEADLINE_S = 120
_REQUEST_DEADLINE_S = 120
_SAVE_DEADLINE_S = 3600
_CHECK_EVERY_S = 30

RECIPE = "recipe.yaml"
_MAX_MEGABYTES = 100
_FOLDER_KEYS = "_dir", "rollouts_from", "save_path"
_CODE = re.compile(r"(.+\.py)(:\w+)?", re.DOTALL)


def submit(config: Config, address: str) -> int:
    """Return the driver's exit status."""
    logging.getLogger("ray").setLevel(logging.ERROR)
    job = f"megaflow-{secrets.token_hex(6)}"
    with tempfile.TemporaryDirectory() as folder:
        write_bundle(config, Path(folder))
        client = _connect(address)
        _start(client, job, folder)
    say(f"submitted {job} to {address}")
    try:
        return _follow(client, job)
    except (OSError, RuntimeError, aiohttp.ClientError) as error:
        raise RunError(f"lost sight of the job, which may go on: see `ray job logs --follow {job}`. {error}") from None


def _connect(address: str) -> JobSubmissionClient:
    """Connect to the dashboard's URL, or to the head's own address, where Ray looks the URL up."""
    # Ray streams the log past any web proxy, so nothing is gained by sending the rest through one.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [exempt, urlsplit(address).hostname]))
    os.environ["RAY_API_SERVER_ADDRESS"] = address  # which Ray prefers to its argument
    try:
        return job_client(address, _REQUEST_DEADLINE_S)
    except AuthenticationError:
        raise UserError(f"the cluster at {address} wants its token; set RAY_AUTH_TOKEN to it") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"cannot reach Ray's jobs API at {address}: {error}") from None


def _start(client: JobSubmissionClient, job: str, folder: str) -> None:
    """Submit the job, with retries. Ray takes an id only once, so a retry cannot start the run twice."""
    # The cluster's own megaflow, or else this one, where the file system is shared.
    entrypoint = f'PATH="$PATH":{shlex.quote(str(Path(sys.executable).parent))} exec megaflow train {RECIPE}'
    environment = {"working_dir": folder, "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_SAVE_DEADLINE_S)}}
    deadline = time.monotonic() + _READY_DEADLINE_S
    while True:
        try:
            client.submit_job(entrypoint=entrypoint, submission_id=job, runtime_env=dict(environment))
            return
        except AuthenticationError:
            raise UserError("the cluster wants its token; set RAY_AUTH_TOKEN to it") from None
        except (OSError, RuntimeError) as error:
            reason = str(error).strip().splitlines()[-1]
            if "agent" not in reason or time.monotonic() > deadline:
                raise RunError(f"the cluster did not take the job: {reason}") from None
            notice("the cluster's job agent is not up yet; trying again")
            time.sleep(1)


def _follow(client: JobSubmissionClient, job: str) -> int:
    is_interrupted = False

    def stop() -> None:
        nonlocal is_interrupted
        if is_interrupted:
            raise KeyboardInterrupt
        is_interrupted = True
        notice("stopping the job, which saves after this step; Ctrl-C again leaves it to that")
        client.stop_job(job)

    async def print_log() -> None:
        async for text in client.tail_job_logs(job):
            print(text, end="", flush=True)

    async def stream() -> None:
        """Show the job's log. A quiet job and a broken connection look alike, so it also asks after the job."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop)
        printing = asyncio.create_task(print_log())
        has_ended = False
        while not (await asyncio.wait([printing], timeout=_CHECK_EVERY_S))[0]:
            if has_ended:
                return
            has_ended = client.get_job_status(job).is_terminal()
        printing.result()

    asyncio.run(stream())
    deadline = time.monotonic() + _REQUEST_DEADLINE_S
    while not (outcome := client.get_job_info(job)).status.is_terminal():
        if time.monotonic() > deadline:
            raise RuntimeError("Its log ended early")
        time.sleep(0.5)
    if outcome.status is JobStatus.STOPPED:
        return 128 + (signal.SIGINT if is_interrupted else signal.SIGTERM)
    if outcome.driver_exit_code is None:
        raise RunError(f"{job} failed: {outcome.message}")
    return int(128 - outcome.driver_exit_code if outcome.driver_exit_code < 0 else outcome.driver_exit_code)


def write_bundle(config: Config, folder: Path) -> None:
    """Write all that a job needs from this machine into a folder: the composed recipe, and the files that it names.

    The job runs in a temporary copy of the folder, so a relative path is either shipped or made absolute.
    """
    bundle = _Bundle(folder)
    values = {key: bundle.relocated(key, operator.attrgetter(key)(config)) for key in KEYS}
    (folder / RECIPE).write_text(to_yaml(with_values(config, values), keep_secrets=True), encoding="utf-8")


class _Bundle:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes = 0
        self._homes: dict[Path, Path] = {}  # of the folders that shipped files are from

    def relocated(self, key: str, value: Any) -> Any:
        if key in KEYS and key.endswith("_files") and value:
            patterns = value if isinstance(value, list | tuple) else [value]
            return [path for pattern in patterns for path in self._data(key, str(pattern))]
        if isinstance(value, dict):
            return {name: self.relocated(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.relocated(key, item) for item in value]
        if not isinstance(value, str) or not value:
            return value
        if code := _CODE.fullmatch(value):
            return self._code(key, code[1]) + (code[2] or "")
        is_local = (key in KEYS and key.endswith(_FOLDER_KEYS)) or (
            key.endswith("path") and glob.glob(glob.escape(value))
        )
        return str(Path(value).absolute()) if is_local and not value.startswith("~") else value

    def _data(self, key: str, pattern: str) -> list[str]:
        """Ship the files of a relative pattern, or those that come with megaflow. Other paths are the cluster's."""
        if names_task(pattern) or (pattern.startswith(("/", "~")) and not Path(pattern).is_relative_to(RECIPES)):
            return [pattern]
        matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise UserError(f"{key}: no file here matches {pattern}; for files on the cluster, give an absolute path")
        return [self._ship(key, Path(match)) for match in matches]

    def _code(self, key: str, name: str) -> str:
        path = Path(name).expanduser()
        if not path.is_file():
            if key in KEYS and not path.is_absolute():
                raise UserError(f"{key}: {name} is not a file here; for one on the cluster, give an absolute path")
            return name
        for module in _importable(path.parent):
            self._ship(key, module, path.parent)
        return self._ship(key, path)

    def _ship(self, key: str, path: Path, root: Path | None = None) -> str:
        root = root or path.parent
        home = self._homes.setdefault(root.resolve(), Path("shipped", str(len(self._homes))))
        name = home / path.relative_to(root)
        if not (self._folder / name).exists():
            try:
                self._bytes += path.stat().st_size
                if self._bytes > _MAX_MEGABYTES << 20:
                    raise UserError(
                        f"{key}: with {path}, the job's files are over {_MAX_MEGABYTES} MB; "
                        "put the data where the cluster can read it, and give its absolute path"
                    )
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self._folder / name)
            except OSError as error:
                raise UserError(f"{key}: cannot ship {path}: {error.strerror}") from None
        return str(name)


def _importable(folder: Path) -> Iterator[Path]:
    """Return the modules and packages in a folder, which a file in it may import."""
    packages = (marker.parent for marker in folder.glob("*/__init__.py"))
    modules = [*folder.glob("*.py"), *(module for package in packages for module in package.rglob("*.py"))]
    return filter(Path.is_file, modules)
