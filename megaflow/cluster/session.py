"""Connect to the Ray cluster in RAY_ADDRESS, or start a private one that lasts as long as the run."""

import logging
import os
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from megaflow.cluster.network import LOOPBACK
from megaflow.cluster.node import member_environment, ray_node
from megaflow.environment import changed_environment
from megaflow.errors import UserError
from megaflow.internals.ray import as_member_of_own_cluster


def is_embedded() -> bool:
    return not os.environ.get("RAY_ADDRESS")


@contextmanager
def ray_session() -> Iterator[dict[str, str]]:
    """Connect to Ray, and yield the environment variables that workers need in this session."""
    if ray.is_initialized():  # the caller's own session
        yield {}
    elif is_embedded():
        member = member_environment(secrets.token_hex(32))
        with (
            ray_node(LOOPBACK, member | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}) as head,
            changed_environment(member),
            as_member_of_own_cluster(),
            _connected(head),
        ):
            yield {}
    else:
        with _connected(os.environ["RAY_ADDRESS"]):
            yield {}


@contextmanager
def _connected(address: str) -> Iterator[None]:
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"cannot reach Ray at RAY_ADDRESS={address}: {error}") from None
    if callable(on_terminate):  # Ray has put its own handler in the place of the caller's
        signal.signal(signal.SIGTERM, on_terminate)
    try:
        yield
    finally:
        ray.shutdown()
