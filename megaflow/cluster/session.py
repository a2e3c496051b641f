"""Connect to the Ray cluster in RAY_ADDRESS, or start a private one that lasts as long as it is in use."""

import logging
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from megaflow.cluster.network import LOOPBACK
from megaflow.cluster.node import member_environment, ray_node
from megaflow.environment import changed_environment
from megaflow.errors import UserError
from megaflow.internals.ray import as_member_of_own_cluster


def is_embedded() -> bool:
    return not os.environ.get("RAY_ADDRESS")


class _SharedSession:
    """A process has one connection to Ray. The first cluster or run makes it, and the last one to end closes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._closing = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not ray.is_initialized():  # if it is, and not by us, it is the caller's to close
                self._closing.enter_context(_new_session())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._closing.close()


ray_session = _SharedSession()


@contextmanager
def _new_session() -> Iterator[None]:
    if not is_embedded():
        with _connected(os.environ["RAY_ADDRESS"]):
            yield
        return
    member = member_environment(secrets.token_hex(32))
    with (
        ray_node(LOOPBACK, member | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}) as head,
        changed_environment(member),
        as_member_of_own_cluster(),
        _connected(head),
    ):
        yield


@contextmanager
def _connected(address: str) -> Iterator[None]:
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"cannot reach Ray at RAY_ADDRESS={address}: {error}") from None
    if callable(on_terminate):  # Ray has put its own handler, which exits, in the place of the caller's
        _handle_termination(on_terminate)
    try:
        yield
    finally:
        ray.shutdown()
        if on_terminate is signal.SIG_DFL:
            _handle_termination(on_terminate)


def _handle_termination(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():  # no other can set one, and so Ray has not either
        signal.signal(signal.SIGTERM, handler)
