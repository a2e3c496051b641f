"""Addresses, interfaces, ports, and a node's share of its machine."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from megaflow.cluster.network import address_towards, interface_with
from megaflow.cluster.node import allotment
from megaflow.errors import UserError
from megaflow.jobs.slurm_task import network
from megaflow.weights.link import Rendezvous, join

pytestmark = pytest.mark.timeout(120)


def test_one_setting_gives_ray_gloo_and_nccl_their_interface(monkeypatch):
    def entries(*addresses):
        return [SimpleNamespace(family=socket.AF_INET6 if ":" in a else socket.AF_INET, address=a) for a in addresses]

    host = {
        "docker0": entries("172.17.0.1"),
        "eth0": entries("fd00::5", "10.0.0.5"),
        "ib0": entries("fe80::1%ib0", "fd77::5"),
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: host)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "the site's")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert network("127.0.0.1") == ("127.0.0.1", {"GLOO_SOCKET_IFNAME": "lo"})
    for name, address in ("eth0", "10.0.0.5"), ("ib0", "fd77::5"):
        monkeypatch.setenv("MEGAFLOW_INTERFACE", name)
        assert network("127.0.0.1") == (address, {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"})
    monkeypatch.setenv("MEGAFLOW_INTERFACE", "ib1")
    with pytest.raises(UserError, match=r"no interface ib1 .* docker0 \(172.17.0.1\), eth0"):
        network("127.0.0.1")


def test_a_node_may_go_by_a_name():
    assert interface_with("localhost") == "lo"


def test_ray_gets_what_slurm_allotted():
    assert allotment({"CUDA_VISIBLE_DEVICES": "4,5"}) == {}
    slurm = {"SLURM_CPUS_ON_NODE": "4", "SLURMD_NODENAME": "n1", "SLURM_GPUS_ON_NODE": "8"}
    assert allotment(slurm) == {"node_name": "n1", "num_cpus": 4, "num_gpus": 8}
    for visible, count in ("4,5", 2), ("GPU-aa,GPU-bb,GPU-cc", 3), ("", 0), ("NoDevFiles", 0):
        assert allotment(slurm | {"CUDA_VISIBLE_DEVICES": visible})["num_gpus"] == count


@pytest.mark.parametrize("host", ["127.0.0.2", "localhost", "::1"])
def test_ranks_meet_on_any_kind_of_address(host):
    if host == "::1" and "::1" not in {entry.address for entry in psutil.net_if_addrs()["lo"]}:
        pytest.skip("needs IPv6 on loopback")
    meeting = Rendezvous(host)
    join(meeting.url).set("greeting", "hello")
    assert urlsplit(meeting.url).hostname == host and join(meeting.url).get("greeting") == b"hello"
    assert address_towards(host) in ("127.0.0.1", "::1")


def test_engines_that_start_at_once_get_distinct_ports():
    with socket.create_server(("127.0.0.2", 0)) as held, ThreadPoolExecutor(8) as threads:
        for _ in range(50):
            meetings = list(threads.map(Rendezvous, ["127.0.0.2"] * 8))
            assert len({held.getsockname()[1], *(urlsplit(meeting.url).port for meeting in meetings)}) == 9
