"""Deadlines while ranks meet."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from megaflow.weights.link import Link, Rendezvous, join

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"], ids=["file", "tcp"])
def test_a_store_waits_as_long_as_the_peers_do(host, monkeypatch):
    monkeypatch.setenv("MEGAFLOW_CALL_TIMEOUT_S", "7200")
    meeting = Rendezvous(host)
    assert join(meeting.url).timeout == timedelta(seconds=7500)


@pytest.mark.timeout(60)
def test_a_peer_that_never_answers_the_probe_is_reported(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("megaflow.weights.link._PROBE_TIMEOUT", timedelta(seconds=1))
    meeting = Rendezvous("127.0.0.1")
    with ThreadPoolExecutor(1) as threads:
        silent = threads.submit(dist.ProcessGroupGloo, join(meeting.url), 0, 2)
        began = time.monotonic()
        with pytest.raises(ConnectionError, match=r"did not finish in 1 s; .*NCCL_DEBUG=INFO"):
            Link.connect(meeting.url, 1, 2, torch.device("cpu"))
    assert time.monotonic() - began < 20
    silent.result().broadcast(torch.ones(1 << 20, dtype=torch.uint8), 0).wait()  # lets the probe's thread end
