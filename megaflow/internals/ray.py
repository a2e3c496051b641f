"""All the private names of Ray that megaflow uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray._private import ray_constants, state, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

# Only a dashboard reads these, and the head would grow by a record for each call.
_WITHOUT_RECORDS = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
# Ray would keep an idle worker for each core, and each of them wakes 100 times a second.
_WITHOUT_IDLE_WORKERS = {"num_workers_soft_limit": 0, "idle_worker_killing_time_threshold_ms": 30_000}


class _QuietNode(Node):
    def start_api_server(self, **_: Any) -> None:
        """Even with the dashboard off, its server would open a port, probe for clouds and report to Ray's makers."""


def start_node(options: dict[str, Any], temp_dir: str) -> Any:
    """Start a node's processes. Without a `gcs_address` among the options, it is the head."""
    is_head = options["gcs_address"] is None
    parameters = RayParams(
        **options,
        temp_dir=temp_dir,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
        _system_config=_WITHOUT_RECORDS | _WITHOUT_IDLE_WORKERS if is_head else None,
    )
    return _QuietNode(parameters, head=is_head, shutdown_at_exit=False)


@contextmanager
def as_member_of_own_cluster() -> Iterator[None]:
    """Make Ray follow the variables of `member_environment`, which it read when it was imported."""
    was_enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled


def free_resources() -> dict[str, dict[str, float]]:
    """Return what each node has free, by its id."""
    return state.available_resources_per_node()


def logs_of_this_node() -> Path:
    assert worker._global_node is not None
    return Path(worker._global_node.get_logs_dir_path())


def job_client(address: str, request_deadline_s: float) -> Any:
    """Connect to a cluster's jobs API. The requests of Ray's own client would wait for ever."""
    from ray.job_submission import JobSubmissionClient  # slow to import, and only `submit` needs it

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(*arguments, **{"timeout": request_deadline_s} | options)

    return Client(address)
