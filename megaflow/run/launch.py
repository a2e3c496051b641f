"""Open a run in its folder and on its cluster, run its flow, and restart it after a failure."""

import errno
import itertools
import json
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from megaflow.atomic import write_atomically
from megaflow.checkpoint.store import Store
from megaflow.cluster.pools import NoRoom
from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.config.secrets import scrubbed
from megaflow.errors import RunError, UserError
from megaflow.preflight.setup import Setup
from megaflow.run.cluster import Cluster
from megaflow.run.loop import Run
from megaflow.run.resume import NothingToDo, begin_start
from megaflow.run.signals import StopRequest
from megaflow.run.starts import record_start
from megaflow.run.val_only import for_validation_alone
from megaflow.tracking.console import notice, say
from megaflow.tracking.folder import RunFolder

_NO_ROOM = errno.ENOSPC, errno.EDQUOT
_PROBE_BYTES = 1 << 20
# A file that lasts from one allocation of a Slurm job to the next.
_RECORD_VARIABLE = "MEGAFLOW_JOB_RECORD"
# They may hold the time, as the quickstart's do.
_NAMING_KEYS = "project_name", "experiment_name", "default_local_dir"


def full_disk_fault(error: Exception, run_folder: Path) -> str | None:
    """Return a message that names the disk, if the run folder's has no room."""
    reason = _failed_probe(run_folder)
    is_of_export = ".final.partial" in str(error) or ".adapter.partial" in str(error)
    if reason is None and is_of_export:  # a failed export has freed its room again
        reason = next((os.strerror(code) for code in _NO_ROOM if os.strerror(code) in str(error)), None)
    if reason is None:
        return None
    folder = run_folder.resolve()
    mount = next(path for path in (folder, *folder.parents) if path.is_mount())
    return (
        f"the disk at {mount}, which holds {run_folder}, is full ({reason}). "
        "Make room there and run the command again; trainer.max_actor_ckpt_to_keep limits the checkpoints"
    )


def _failed_probe(folder: Path) -> str | None:
    """Return why a write fails for want of room, if it does.

    A quota does not show in the disk's free space, so this tries a write.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(_PROBE_BYTES))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        return error.strerror if error.errno in _NO_ROOM else None
    return None


def can_requeue() -> bool:
    return bool(os.environ.get(_RECORD_VARIABLE))


def record_run(config: Config, restarts: int) -> None:
    if record := os.environ.get(_RECORD_VARIABLE):
        names = {f"trainer.{key}": getattr(config.trainer, key) for key in _NAMING_KEYS}
        try:
            write_atomically(Path(record), json.dumps({"names": names, "restarts": restarts}))
        except OSError as error:
            raise UserError(
                f"cannot write {record} ({error.strerror}), by which a requeued job finds its run; "
                "give the job a working directory that it can write to, with sbatch --chdir"
            ) from None


def recorded_run(setup: Setup) -> tuple[Setup | None, int]:
    """Return the run that an earlier allocation of this job began, and the restarts that it has used."""
    record = os.environ.get(_RECORD_VARIABLE)
    if not record or not os.path.exists(record):
        return None, 0
    facts = json.loads(Path(record).read_bytes())
    return replace(setup, config=with_values(setup.config, facts["names"])), facts["restarts"]


def continued(setup: Setup) -> Setup:
    """Whatever the mode, the first start left only this run's checkpoints in the folder. Without one, start over."""
    mode = "resume_path" if setup.config.trainer.resume_mode == "resume_path" else "disable"
    mode = "auto" if last_checkpoint(setup.config) else mode
    return replace(setup, config=with_values(setup.config, {"trainer.resume_mode": mode}))


def last_checkpoint(config: Config) -> Path | None:
    folder = Path(config.trainer.default_local_dir).expanduser().absolute()
    checkpoint = Store(folder).latest()[0] if folder.is_dir() else None
    return checkpoint.folder if checkpoint else None


class Outcome(NamedTuple):
    folder: Path
    is_cut_short: bool = False  # at a stop request, with a checkpoint from which it can be resumed


def train(setup: Setup, stop: StopRequest | None = None) -> Outcome:
    """Run the flow to its end, or until it is asked to stop."""
    if setup.config.trainer.val_only:
        with open_run(setup) as validating:
            setup.flow(validating)
        return Outcome(validating.folder.path)
    requeued, used = recorded_run(setup)
    setup = requeued or setup
    is_cut_short = _train_with_restarts(setup, stop or StopRequest(), bool(requeued), used)
    return Outcome(Path(setup.config.trainer.default_local_dir).expanduser().absolute(), is_cut_short)


def _train_with_restarts(setup: Setup, stop: StopRequest, is_requeued: bool, used: int) -> bool:
    """Return whether the run was cut short. A requeued job has `used` some of its restarts already."""
    config = setup.config
    has_started = False
    for restarts in itertools.count(used):
        run = None
        try:
            with open_run(setup, stop, is_requeued or restarts > 0, restarts) as run:
                has_started = True
                stop.can_wait_for_step = run.can_wait_for_step
                setup.flow(run)
            return stop() and run.is_stopped and run.step != config.trainer.stop_after_step
        except NothingToDo as reason:
            print(reason)
            break
        except (RunError, OSError) as error:
            full_disk = full_disk_fault(error, Path(config.trainer.default_local_dir).expanduser().absolute())
            if not (full_disk or isinstance(error, RunError)):
                raise
            last = last_checkpoint(config)
            kept = f"The last complete checkpoint is {last}" if last else "There is no checkpoint yet"
            report = f"{full_disk or scrubbed(str(error))}\n{kept}"
            if full_disk:  # a restart would meet the same disk
                raise RunError(report) from None
            if isinstance(error, NoRoom) and has_started and can_requeue():
                notice(f"{report}\nthe allocation has lost a node, so the restart needs another")
                stop.signal = stop.signal or signal.SIGUSR1
                return True
            # With the model exported, a restart would train it again, or skip what failed.
            may_restart = restarts < config.trainer.max_restarts and not (run and run.folder.final.exists())
            saved_as_asked = run and run.is_stopped and last and last.name == f"global_step_{run.step}"
            if stop() and (may_restart or saved_as_asked):
                notice(report)  # the next start goes on from that checkpoint
                # Or a save that always fails would requeue the job for ever.
                record_run(config, restarts if saved_as_asked else restarts + 1)
                return True
            if not may_restart:
                raise RunError(report) from None
            stop.can_wait_for_step = lambda: False
            notice(f"{report}\nrestart {restarts + 1} of {config.trainer.max_restarts}")
    return False


@contextmanager
def open_run(
    setup: Setup, should_stop: Callable[[], bool] = lambda: False, is_continued: bool = False, restarts: int = 0
) -> Iterator[Run]:
    if setup.config.trainer.val_only:
        setup = for_validation_alone(setup)
    config = setup.config
    placement = setup.placement
    trainer = config.trainer
    pool_of_role = placement.pool_of_role
    with closing(RunFolder(trainer.default_local_dir)) as folder:
        start = begin_start(continued(setup) if is_continued else setup, folder)
        record_start(setup, folder.path)
        record_run(config, restarts)
        devices = sum(map(sum, placement.pools.values()))
        unit = "GPU(s)" if trainer.device == "cuda" else "CPU rank(s)"
        say(f"starting {', '.join(pool_of_role)} on {devices} {unit}; the run folder is {folder.path}")
        with ExitStack() as stack:
            # Not entered, since that would wait for the models, and the scorers and agents start beside them.
            cluster = stack.push(Cluster(setup.cluster_plan(folder, start.checkpoint)))
            run = stack.enter_context(closing(Run(setup, folder, cluster, start, should_stop)))
            try:
                yield run
                run.finish()
            except (Exception, SystemExit):
                run.save_after_failure()
                raise
