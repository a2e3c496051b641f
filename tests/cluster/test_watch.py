"""A worker that hangs, freezes or dies is named, also when its peers fail first."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from megaflow.cluster import watch
from megaflow.cluster.group import Worker, WorkerGroup, WorkerSettings, remote
from megaflow.cluster.pools import Pools
from megaflow.errors import RunError
from megaflow.weights.link import peer_timeout

pytestmark = pytest.mark.timeout(180)


def test_the_worker_at_fault_is_named(ray_cluster, tmp_path, monkeypatch):
    class Peer(Worker):
        @remote()
        def start_scheduler(self):
            self.scheduler = subprocess.Popen(["sleep", "180"])
            return self.scheduler.pid

        @remote()
        def patience(self):
            return peer_timeout().total_seconds()

        @remote()
        def stall(self, release):
            while self.place.index == 1 and not release.exists():
                time.sleep(0.05)

        @remote()
        def fail(self):
            time.sleep(0.2 * (self.place.index == 0))
            raise ValueError(["a consequence", "the cause"][self.place.index])

        @remote()
        def die(self):
            if self.place.index == 0:
                raise ConnectionError("closed by peer")
            print("Fatal Python error: the first", *range(200), "the last", sep="\n", file=sys.stderr, flush=True)
            self.scheduler.kill()
            os.kill(os.getpid(), signal.SIGKILL)

    with closing(Pools({"all": [2]}, "cpu")) as pools:
        group = WorkerGroup("peer", Peer, pools["all"], WorkerSettings("cpu", {}, tmp_path, call_timeout_s=7200))
        group.wait_until_up()
        assert min(group.call(Peer.patience).result()) > 7200, "or a waiting peer would fail first, and be blamed"
        schedulers = group.call(Peer.start_scheduler).result()
        with pytest.raises(RunError, match=r"^peer worker 1 on 127.0.0.1 failed(.|\n)*ValueError: the cause$"):
            group.call(Peer.fail).result()

        with monkeypatch.context() as patch, pytest.raises(RunError) as late:
            patch.setattr(group, "settings", WorkerSettings("cpu", {}, tmp_path, call_timeout_s=0.5))
            group.call(Peer.stall, tmp_path / "first").result()
        assert late.match(r"^peer worker 1 on 127.0.0.1 did not answer the call 'stall' in trainer.call_timeout_s=0.5")
        assert " in stall\n" in (tmp_path / "peer-1.log").read_text()
        (tmp_path / "first").touch()

        monkeypatch.setattr(watch, "_INSPECT_EVERY_S", 0.1)
        os.kill(schedulers[0], signal.SIGSTOP)  # of the worker that answers, as on a replica's second node
        with pytest.raises(RunError, match=rf"^peer worker 0 .* is frozen: its process {schedulers[0]} "):
            group.call(Peer.stall, tmp_path / "second").result()
        os.kill(schedulers[0], signal.SIGKILL)
        (tmp_path / "second").touch()

        with pytest.raises(RunError, match=r"^peer worker 1 on 127.0.0.1 died.*\n(.|\n)*: the first\n(.|\n)*the last"):
            group.call(Peer.die).result()
