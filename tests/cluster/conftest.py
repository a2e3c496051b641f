import os
import shutil
import subprocess

import pytest

from tests.cluster.machines import Machines, Slurm
from tests.cluster.processes import Marked


@pytest.fixture
def marked():
    with Marked() as processes:
        yield processes


@pytest.fixture
def machines():
    if os.geteuid() or not shutil.which("ip") or subprocess.call(["unshare", "--net", "--mount", "true"]):
        pytest.skip("needs root, namespaces and iproute2")
    with Marked() as daemons:
        yield Machines(daemons.folder, daemons.environment)


@pytest.fixture
def slurm(machines):
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client and munge")
    return Slurm(machines)
