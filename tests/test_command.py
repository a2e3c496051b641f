"""`megaflow train` as users start it: in a process of its own, with nothing warm."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.support.runs import megatron, read_metrics, tiny_overrides, write_rows

ROOT = Path(__file__).parents[1]
TRAIN = [sys.executable, "-m", "megaflow", "train"]


@pytest.fixture
def marked():
    """An environment that marks a command's processes, and a function that lists those still alive."""
    mark = uuid.uuid4().hex
    # Ray's process titles overwrite the environment unless told not to.
    environment = os.environ | {"TEST_MARK": mark, "SPT_NOENV": "1"}

    def survivors():
        found = psutil.process_iter(["environ", "status"])
        return [p for p in found if (p.info["environ"] or {}).get("TEST_MARK") == mark and p.info["status"] != "zombie"]

    def survivors_after(seconds):
        deadline = time.monotonic() + seconds
        while survivors() and time.monotonic() < deadline:
            time.sleep(0.2)
        return survivors()

    yield environment, survivors_after
    for process in survivors():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_run_stays_on_loopback_and_leaves_nothing_behind(tiny, tmp_path, marked):
    environment, survivors_after = marked
    temporary, home, trace = tmp_path / ("long" * 30), tmp_path / "home", tmp_path / "trace"
    temporary.mkdir(), home.mkdir()
    scratch_before, shared_before = set(Path("/tmp").glob("mf-*")), set(os.listdir("/dev/shm"))
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s0", "-o", trace]
    overrides = [f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['9+9='])}", megatron("actor", pp=2)]
    done = subprocess.run(
        [*strace, *TRAIN, *tiny_overrides(tiny(), tmp_path), *overrides, "rollout.tensor_model_parallel_size=2"],
        env=environment | {"TMPDIR": str(temporary), "HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and not done.stderr, done.stderr

    assert re.search(r"^step 2/3 \| reward [\d.]+ .* gap \de-0\d \| [\d.]+ s \| [\d.]+ s left$", done.stdout, re.M)
    assert re.search(r"before training:\n.*\n.*'9\+9=' -> (.|\n)*after step 3:\n  toy/acc/mean@1 = .*from", done.stdout)
    assert len(read_metrics(tmp_path / "run")) == 4 and (tmp_path / "run/config.yaml").exists()

    contacts = set(re.findall(r'port=htons\((\d+)\)[^}]*?"([\d.:a-f]+)"', trace.read_text()))
    assert contacts and "53" not in {port for port, _ in contacts}
    addresses = {ipaddress.ip_address(host.removeprefix("::ffff:")) for _, host in contacts}
    assert all(address.is_loopback for address in addresses), addresses
    assert not survivors_after(0)
    assert set(Path("/tmp").glob("mf-*")) == scratch_before and set(os.listdir("/dev/shm")) == shared_before
    assert not (home / "ray_bootstrap_config.yaml").exists() and not (home / ".ray").exists()


def test_ctrl_c_ends_every_process(tiny, tmp_path, marked):
    environment, survivors_after = marked
    # A shell starts background jobs with SIGINT ignored, which the command would inherit.
    as_in_a_terminal = ["env", "--default-signal=INT"]
    command = [*as_in_a_terminal, *TRAIN, *tiny_overrides(tiny(), tmp_path), "trainer.total_training_steps=10000"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        assert any(line.startswith("step") for line in run.stdout)
        assert len(survivors_after(0)) > 5
        run.send_signal(signal.SIGINT)
        assert run.communicate(timeout=60)[1] == "megaflow: interrupted\n" and run.returncode == 130
    assert not survivors_after(5)


TWO_NODES = """
import os, subprocess, sys, tempfile
from pathlib import Path
from ray.cluster_utils import Cluster
from megaflow.cluster.session import private_environment

with tempfile.TemporaryDirectory(dir="/tmp") as scratch, private_environment(Path(scratch)):
    cluster = Cluster()
    for address in "127.0.0.2", "127.0.0.3":
        cluster.add_node(num_cpus=1, node_ip_address=address, include_dashboard=False)
    try:
        code = subprocess.call(sys.argv[1:], env=os.environ | {"RAY_ADDRESS": cluster.address})
    finally:
        cluster.shutdown()
sys.exit(code)
"""


def test_a_pipeline_and_a_replica_span_the_two_nodes_of_a_cluster(tiny, tmp_path, marked):
    layout = ["trainer={device:cpu,nnodes:2}", megatron("actor", pp=2), "rollout.tensor_model_parallel_size=2"]
    command = [sys.executable, "-c", TWO_NODES, *TRAIN, *tiny_overrides(tiny(), tmp_path), *layout]
    subprocess.run(command, env=marked[0], check=True)
    assert [row["training/rollout_logprob_gap"] < 1e-4 for row in read_metrics(tmp_path / "run")] == [True] * 3
    for role in "actor", "rollout":
        first_lines = {log.read_text().splitlines()[0] for log in (tmp_path / "run/logs").glob(f"{role}-*")}
        assert {line.split()[-1] for line in first_lines} == {"127.0.0.2", "127.0.0.3"}


def test_help_imports_no_engine():
    code = "import sys, megaflow.cli; print(sorted({'torch', 'ray', 'hydra'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert "RECIPE" in subprocess.check_output([*TRAIN, "--help"], text=True)


def test_the_wheel_holds_every_module_and_recipe(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "checkpoints", "build")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    packed = set(zipfile.ZipFile(next((source / "dist").glob("*.whl"))).namelist())
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("megaflow/**/*.py")} <= packed
    assert {f"megaflow/{path.relative_to(ROOT)}" for path in ROOT.glob("configs/**/*.[yj]*l")} <= packed
