"""Train through the jobs API of a running Ray cluster: ship, submit once, stream the log, and return the status."""

import asyncio
import logging
import os
import secrets
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from megaflow.config.schema import Config
from megaflow.errors import RunError, UserError
from megaflow.internals.ray import job_client
from megaflow.jobs.bundle import RECIPE, write_bundle
from megaflow.tracking.console import notice, say

_READY_DEADLINE_S = 120
_REQUEST_DEADLINE_S = 120
_SAVE_DEADLINE_S = 3600
_CHECK_EVERY_S = 30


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
    """`address` is the dashboard's URL, or else the head's own address, where Ray looks the URL up."""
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
    """Under one id, which Ray takes only once, so that trying again cannot start the run twice."""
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
