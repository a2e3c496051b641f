"""A Slurm job's task on one node: its part of the Ray cluster, and on the first node the driver."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

from megaflow.cluster.network import address_on, address_towards, interface_with
from megaflow.cluster.node import member_environment, ray_node
from megaflow.errors import RunError, UserError
from megaflow.jobs.slurm import REPORT, SIGNALS


def network(peer: str) -> tuple[str, dict[str, str]]:
    """Return this node's address for Ray, and the variables that put gloo and NCCL on the same interface."""
    chosen = os.environ.get("MEGAFLOW_INTERFACE")
    address = address_on(chosen) if chosen else address_towards(peer)
    if not (interface := chosen or interface_with(address)):
        return address, {}
    variables = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return address, {name: value for name, value in variables.items() if chosen or name not in os.environ}


class _Task:
    def __init__(self, words: list[str]) -> None:
        self._words = words
        self._name = os.environ["SLURMD_NODENAME"]
        self._is_first = os.environ["SLURM_PROCID"] == "0"
        self._environment = dict(os.environ)
        self._driver: subprocess.Popen[bytes] | None = None
        self._held_signals: list[int] = []
        self._closing = ExitStack()

    def obey(self) -> None:
        for number in SIGNALS:
            signal.signal(number, lambda number, _: self._pass_on(number))
        with self._closing:
            if not (peer := os.environ.get("MEGAFLOW_JOB_PEER")):  # on one node, the driver starts Ray itself
                _report(f"ready {self._name}")
            elif self._is_first:
                self._start_ray(peer, head=None)
            for line in sys.stdin:
                order, _, value = line.strip().partition(" ")
                if order == "join" and not self._is_first:
                    self._start_ray(urlsplit(f"//{value}").hostname or "", head=value)
                elif order == "run" and self._is_first:
                    self._start_driver()
                elif order == "signal":
                    self._pass_on(int(value))
                elif order == "end":
                    break

    def _start_ray(self, peer: str, head: str | None) -> None:
        try:
            address, variables = network(peer)
            member = member_environment(os.environ["RAY_AUTH_TOKEN"])
            head = self._closing.enter_context(ray_node(address, member | variables, head))
        except (UserError, RunError) as error:
            print(f"megaflow: on {self._name}, {error}", file=sys.stderr, flush=True)
            _report(f"exit {2 if isinstance(error, UserError) else 1}")
            return
        self._environment |= member | {"RAY_ADDRESS": head}
        print(f"{self._name} is in the Ray cluster as {address}", flush=True)
        if self._is_first:
            _report(f"head {head}")
        _report(f"ready {self._name}")

    def _start_driver(self) -> None:
        # Blocked, a warning waits until the driver has a handler for it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        command = [sys.executable, "-P", "-m", "megaflow", *self._words]
        self._driver = driver = subprocess.Popen(command, env=self._environment, stdin=subprocess.DEVNULL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._closing.callback(driver.kill)
        threading.Thread(target=lambda: _report(f"exit {driver.wait()}"), daemon=True).start()
        for number in self._held_signals:
            driver.send_signal(number)

    def _pass_on(self, number: int) -> None:
        if self._driver:
            self._driver.send_signal(number)
        else:
            self._held_signals.append(number)


def _report(line: str) -> None:
    os.write(1, f"{REPORT}{line}\n".encode())


if __name__ == "__main__":
    _Task(sys.argv[1:]).obey()
