"""`megaflow train` as users start it: in a process of its own, with nothing warm."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.cluster.processes import Marked
from tests.support.runs import megatron, read_metrics, tiny_overrides, write_rows

ROOT = Path(__file__).parents[1]
TRAIN = [sys.executable, "-m", "megaflow", "train"]


@pytest.fixture
def marked():
    with Marked() as processes:
        yield processes


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.slow
def test_a_run_stays_on_loopback_and_leaves_nothing_behind(tiny, tmp_path, marked):
    temporary, home, trace = tmp_path / ("long" * 30), tmp_path / "home", tmp_path / "trace"
    temporary.mkdir(), home.mkdir()
    scratch_before, shared_before = set(Path("/tmp").glob("mf-*")), set(os.listdir("/dev/shm"))
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s0", "-o", trace]
    overrides = [f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['9+9='])}", megatron("actor", pp=2)]
    done = subprocess.run(
        [*strace, *TRAIN, *tiny_overrides(tiny(), tmp_path), *overrides, "rollout.tensor_model_parallel_size=2"],
        env=marked.environment | {"TMPDIR": str(temporary), "HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and all(line.startswith("note: ") for line in done.stderr.splitlines()), done.stderr

    assert re.search(r"^step 2/3 \| reward [\d.]+ .* gap \de-0\d \| [\d.]+ s \| [\d.]+ s left$", done.stdout, re.M)
    assert re.search(r"before training:\n.*\n.*'9\+9=' -> (.|\n)*after step 3:\n  toy/acc/mean@1 = .*from", done.stdout)
    assert len(read_metrics(tmp_path / "run")) == 4 and (tmp_path / "run/config.yaml").exists()

    contacts = set(re.findall(r'port=htons\((\d+)\)[^}]*?"([\d.:a-f]+)"', trace.read_text()))
    assert contacts and "53" not in {port for port, _ in contacts}
    addresses = {ipaddress.ip_address(host.removeprefix("::ffff:")) for _, host in contacts}
    assert all(address.is_loopback for address in addresses), addresses
    assert not marked.survivors_after(0)
    assert set(Path("/tmp").glob("mf-*")) == scratch_before and set(os.listdir("/dev/shm")) == shared_before
    assert not (home / "ray_bootstrap_config.yaml").exists() and not (home / ".ray").exists()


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
    assert {f"megaflow/{path.relative_to(ROOT)}" for path in ROOT.glob("configs/*.py")} <= packed
