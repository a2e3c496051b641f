"""Bring a run up on Ray, run its flow, and take it down again."""

import itertools
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from megaflow.cluster.group import WorkerSettings
from megaflow.cluster.pools import Pools
from megaflow.cluster.reservation import NoRoom
from megaflow.cluster.session import is_embedded, ray_session
from megaflow.config.schema import Config
from megaflow.config.secrets import scrubbed
from megaflow.engines.sglang.settings import nccl_environment
from megaflow.errors import RunError, UserError, refuse
from megaflow.preflight.host_needs import HostNeed, host_findings
from megaflow.preflight.setup import Setup
from megaflow.roles.role import Deployment
from megaflow.run.disk import full_disk_fault
from megaflow.run.loop import Run
from megaflow.run.restart import can_requeue, continued, last_checkpoint, record_run, recorded_run
from megaflow.run.resume import NothingToDo, begin_start
from megaflow.run.signals import StopRequest
from megaflow.run.starts import record_start
from megaflow.run.val_only import for_validation_alone
from megaflow.tracking.console import notice, say
from megaflow.tracking.folder import RunFolder


def train(setup: Setup, stop: StopRequest | None = None) -> bool:
    """Run the flow, with its restarts. Return whether it was cut short at the request, and can be resumed."""
    if setup.config.trainer.val_only:
        with open_run(setup) as validating:
            setup.flow(validating)
        return False
    requeued, used = recorded_run(setup)
    stop = stop or StopRequest()
    setup = requeued or setup
    config = setup.config
    has_started = False
    for restarts in itertools.count(used):
        run = None
        try:
            with open_run(setup, stop, bool(requeued or restarts), restarts) as run:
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
        with (
            ray_session() as environment,
            closing(Pools(placement.pools, trainer.device, config.placement.timeout_s)) as pools,
            pools.keeping_rays_logs(folder.logs / "ray" / time.strftime("%Y-%m-%d_%H-%M-%S")),
        ):
            if not is_embedded():
                _require_shared_folders(setup, folder, pools)
                _require_host_memory(setup, pools)
            if "rollout" in pool_of_role and pool_of_role["actor"] != pool_of_role["rollout"]:
                environment = environment | nccl_environment(config.rollout)
            environment = _users_variables(config) | environment
            worker_settings = WorkerSettings(trainer.device, environment, folder.logs, trainer.call_timeout_s)
            deployment = Deployment(pools, pool_of_role, worker_settings, setup.dtype)
            with closing(Run(setup, folder, deployment, start, should_stop)) as run:
                try:
                    yield run
                    run.finish()
                except (Exception, SystemExit):
                    run.save_after_failure()
                    raise


def _users_variables(config: Config) -> dict[str, str]:
    variables = {name: value for name, value in config.trainer.env_vars.items() if value is not None}
    return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in variables.items()}


def _require_host_memory(setup: Setup, pools: Pools) -> None:
    needs: dict[tuple[str, int], list[HostNeed]] = defaultdict(list)
    for pool, pool_needs in setup.host_needs.items():
        for node, need in zip(pools[pool].nodes, pool_needs, strict=True):
            needs[node.name, node.memory].append(need)
    findings = [
        host_findings(setup.config, HostNeed.of_all(parts), memory, f"the node {name}")
        for (name, memory), parts in needs.items()
    ]
    # The nodes are mostly alike, so one line stands for all.
    refuse([fault for faults, _ in findings for fault in faults][:1])
    for warning in [warning for _, warnings in findings for warning in warnings][:1]:
        notice(warning)


def _require_shared_folders(setup: Setup, folder: RunFolder, pools: Pools) -> None:
    """Check that every node sees the folders. It takes a new file, as a node may have its own folder of that name."""
    if "working_dir_files" in folder.path.parts:
        notice("the run folder is inside the Ray job's temporary folder; set an absolute trainer.default_local_dir")
    with tempfile.NamedTemporaryFile(prefix=".probe-", dir=folder.path) as probe:
        if nodes := pools.nodes_without(Path(probe.name)):
            raise UserError(
                f"the run folder {folder.path} cannot be seen from {', '.join(nodes)}; "
                "set trainer.default_local_dir to a path on a file system that every node shares"
            )
    for model in setup.model_folders:
        pools.require_model(model)
