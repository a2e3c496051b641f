"""`launch/gpu.sh` on the null GPU, from an environment that `launch/pack.sh` has packed. It needs 16 GB of disk."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from gpu_box.parts import all_parts
from tests.emulated.launcher import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]
PROBE = "import megaflow, megaflow.configs, torch; print(megaflow.__file__, megaflow.configs.__file__, torch.__file__)"


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for large in "pack", "box":
        shutil.rmtree(tmp_path / large, ignore_errors=True)


def on_the_box(folder, *command, python=sys._base_executable):
    """Run a command with nothing of this checkout, its caches or the Hub at hand, and return what it printed."""
    paths = [path for path in os.get_exec_path() if not path.startswith(str(ROOT))]
    variables = {"PATH": os.pathsep.join(paths), "HOME": str(folder / "home"), "MEGAFLOW_PYTHON": python}
    finished = subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True)
    print(finished.stdout)
    assert finished.returncode == 0
    return finished.stdout


def run_parts(folder, *names):
    """Return the names of the parts that have passed."""
    command = ["box/launch/null-gpu.sh", "box/launch/gpu.sh", "--small", "--jobs=2", "--results=results", *names]
    on_the_box(folder, *command)
    results = json.loads((folder / "results/results.json").read_text())["parts"]
    return {name for name, result in results.items() if result["state"] == "passed"}


def test_every_part_runs_from_a_whole_pack(folder):
    subprocess.run([ROOT / "launch/pack.sh", folder / "pack"], check=True)
    on_the_box(folder, "bash", "pack/unpack.sh", "box")
    shutil.rmtree(folder / "pack")
    places = on_the_box(folder, "box/.venv/bin/python", "-c", PROBE).split()
    assert all(place.startswith(f"{folder}/box/") for place in places)
    assert run_parts(folder, "rates") == {"rates"}
    assert run_parts(folder) == {part.name for part in all_parts(is_small=True)}
    assert not (folder / "results/rates/output-1.log").exists()  # the second command went on from the first


def test_a_slim_pack_in_parts_takes_the_rest_from_the_box(folder):
    """This environment plays the box's."""
    (folder / "listing").write_text("numpy\nscipy\nnvidia-cublas\nnvidia-cudnn-cu13\ntorch==2.11.0\n")
    options = ["--slim=9.0", "--part-mb=56", f"--from-box={folder / 'listing'}"]
    subprocess.run([ROOT / "launch/pack.sh", folder / "pack", *options], check=True)
    sizes = [path.stat().st_size for path in (folder / "pack").glob("part-*")]
    assert len(sizes) > 1 and max(sizes) <= 56e6
    on_the_box(folder, "bash", "pack/unpack.sh", "box", python=sys.executable)
    site = folder / "box/.venv/lib/python3.12/site-packages"
    assert (site / "numpy/__init__.py").is_symlink() and not (site / "torch/__init__.py").is_symlink()
    assert not (site / "mypy").exists()
    assert run_parts(folder, "family-qwen3_moe", "step-135m") == {"family-qwen3_moe", "step-135m"}
