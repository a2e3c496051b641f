"""A Ray node of our own, which lasts as long as the process that asked for it, however that process ends."""

import ctypes
import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from megaflow.config.secrets import scrubbed
from megaflow.errors import RunError

_REQUEST = ".megaflow-request"
_MOST_BYTES = 4 << 20  # of each file's end
_OF_RAY = "raylet.*", "gcs_server.*", "*agent*.log", "*agent*.err", "python-core-*.log", "debug_state*.txt"
# Ray refuses to start with AMD's variables, which Slurm sets beside CUDA_VISIBLE_DEVICES by default.
OTHER_GPU_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
# A Unix socket's path has at most 107 bytes, of which Ray takes about 65 and our folder's name 12.
_LONGEST_TEMP_FOLDER = 28
_START_DEADLINE_S = 240
# Ray has fixed limits of its own, which a first import from a network file system can exceed.
_START_TRIES = 4
_END_DEADLINE_S = 60
_PR_SET_CHILD_SUBREAPER = 36
_DEFAULT_VARIABLES = {
    "RAY_worker_niceness": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",  # it inspects every process, for a dashboard that our nodes do not have
}


def request_copy(logs: Path, job: str, target: Path) -> None:
    """Ask for a node's Ray logs to be copied to the run folder, since Ray's own folder goes away with the node.

    A run withdraws its request when it ends well. After a failure the driver has each node grant it. If the driver or
    the node's Ray has died, the keeper of a node of our own does so as it ends.
    """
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


def member_environment(token: str) -> dict[str, str]:
    """Return the variables for the nodes and the driver of a cluster of our own."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray looks for its own address by way of a public DNS server
    }


@contextmanager
def ray_node(address: str, environment: Mapping[str, str], head: str | None = None) -> Iterator[str]:
    """Join `head`, or be the head. Yield the head's address once this node takes work. The kernel picks all ports."""
    options = {"node_ip_address": address, "gcs_address": head} | allotment(os.environ)
    inherited = {name: value for name, value in os.environ.items() if name not in OTHER_GPU_VARIABLES}
    for tries_left in reversed(range(_START_TRIES)):
        with _keeper(options, {**_DEFAULT_VARIABLES, **inherited, **environment}) as (answer, log):
            answers = select.select([answer], [], [], _START_DEADLINE_S)[0]
            if answers and (head := answer.readline().strip()):
                yield head
                return
            log.seek(0)
            cause = "".join(log.readlines()[-30:]).rstrip()
        if not (answers and tries_left and "timed out" in cause.lower()):
            outcome = "failed to start" if answers else f"did not start in {_START_DEADLINE_S} s"
            raise RunError(f"Ray {outcome} on {address}:\n{cause}")
        print(f"note: Ray timed out starting on {address}; trying again", file=sys.stderr, flush=True)


@contextmanager
def _keeper(options: dict[str, Any], environment: dict[str, str]) -> Iterator[tuple[IO[str], IO[str]]]:
    """Start the keeper. Yield its output, where it gives the head's address, and its log."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, json.dumps(options)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )
        assert keeper.stdout
        try:
            yield keeper.stdout, log
        finally:
            with suppress(subprocess.TimeoutExpired):  # a process stuck in the kernel; the keeper goes on trying
                keeper.communicate("end", _END_DEADLINE_S)


def allotment(environment: Mapping[str, str]) -> dict[str, Any]:
    """Return what Slurm gave this node. Left to itself, Ray would count the whole machine."""
    cpus = environment.get("SLURM_CPUS_ON_NODE")
    gpus = environment.get("SLURM_GPUS_ON_NODE")
    if cpus is None:
        return {}
    share: dict[str, Any] = {"node_name": environment.get("SLURMD_NODENAME"), "num_cpus": int(cpus)}
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        share["num_gpus"] = sum(name not in ("", "-1", "NoDevFiles") for name in visible.split(","))
    elif gpus is not None:
        share["num_gpus"] = int(gpus)
    return share


def _keep(options: dict[str, Any]) -> None:
    """Start the node, and when stdin says so or closes, end all that descends from it and remove its files."""
    # Ray inherits this. Slurm may signal every process of a job, and the driver needs its workers to save.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT})
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans stay our descendants
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="mf-", dir=parent, ignore_cleanup_errors=True) as scratch:
        if os.fork() == 0:
            _serve(options, scratch)
        os.close(1)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps them
        select.select([sys.stdin], [], [])
        while descendants := [p for p in psutil.Process().children(recursive=True) if _kill(p)]:
            psutil.wait_procs(descendants, timeout=0.05)
        grant_requests(Path(scratch, "session_latest", "logs"))


def _kill(process: psutil.Process) -> bool:
    """Kill a process, and say whether it was still alive."""
    with suppress(psutil.NoSuchProcess):
        process.kill()
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _serve(options: dict[str, Any], scratch: str) -> None:
    """Run the node. This never returns, since the folder is the keeper's to remove."""
    try:
        answer = os.dup(1)
        os.dup2(2, 1)
        os.environ["TMPDIR"] = scratch
        files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # the usual 1,024 are too few for Ray
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, min(most_files, 65536)), most_files))

        from megaflow.internals.ray import start_node  # only this child needs Ray

        node = start_node(options, scratch)
        os.write(answer, f"{node.address}\n".encode())
        select.select([sys.stdin], [], [])
    except BaseException as error:
        for log in Path(scratch).glob("session_latest/logs/*.err"):
            sys.stderr.writelines(f"{log.name}: {line}\n" for line in log.read_text(errors="replace").splitlines()[:6])
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


if __name__ == "__main__":
    _keep(json.loads(sys.argv[1]))
