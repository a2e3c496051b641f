"""What a worker makes of its host's limits."""

import resource
import subprocess
import sys

import psutil
import pytest

from megaflow.cluster import host_memory
from megaflow.errors import UserError
from megaflow.preflight.memory.host_needs import HostNeed
from megaflow.run.launch import open_run
from tests.support.runs import tiny_setup


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 2**30}, 2**30),
        ("0::/", {"memory.max": 2**29}, 2**29),
        ("5:cpu:/other\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": 2**28}, 2**28),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, psutil.virtual_memory().total),
    ],
)
def test_host_memory_is_the_lowest_limit(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    assert host_memory.host_memory() == expected


def test_pools_that_share_a_clusters_node_must_fit_it_together(ray_cluster, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("megaflow.run.cluster.is_embedded", lambda: False)
    setup = tiny_setup(tiny(), tmp_path, "placement.pools={actor:1,rollout:1}")
    need = HostNeed(offloaded=0.6 * host_memory.host_memory())
    monkeypatch.setattr(type(setup), "host_needs", {"actor": [need], "rollout": [need]})
    with pytest.raises(UserError, match=r"GiB of host memory .* the node 127.0.0.1 allows \d+ GiB"):
        with open_run(setup):
            pass


_ENTER = """
import resource, sys
from pathlib import Path
from megaflow.cluster.shell import Shell

resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))
Shell().enter({}, Path(sys.argv[1]), "a worker")
print(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0])
"""


def test_a_worker_may_lock_as_much_memory_as_the_host_allows(tmp_path):
    subprocess.run([sys.executable, "-c", _ENTER, tmp_path / "log"], check=True, timeout=60)
    assert int((tmp_path / "log").read_text().split()[-1]) == resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
