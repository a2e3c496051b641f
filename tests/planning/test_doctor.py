import importlib.metadata
import os
import resource
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import patch

import pytest

from megaflow.cli import main
from megaflow.errors import RunError
from megaflow.planning.doctor import _gpus
from megaflow.planning.rehearsal import run_tiny
from megaflow.tracking.console import notice, say
from megaflow.tracking.gpus import Card, Survey

ROOT = Path(__file__).parents[2]


@pytest.fixture
def doctor(capsys, tmp_path):
    def run(folder=tmp_path):
        with patch.dict(os.environ, SGLANG_CACHE_DIR=str(tmp_path / "kernels")):
            status = main(["doctor", str(folder)])
        return status, " ".join(capsys.readouterr().out.split())

    return run


def test_this_environment_is_ready(doctor):
    status, text = doctor()
    assert status == 0 and "megatron-core 0.21.0" in text and "GiB free in /dev/shm" in text and "problem" not in text


def test_each_finding_is_printed_before_the_next_check_begins(doctor, capsys, monkeypatch):
    printed = []
    monkeypatch.setattr("megaflow.planning.doctor.host_memory", lambda: printed.append(capsys.readouterr().out) or 0)
    doctor()
    assert "versions" in printed[0] and "network" in printed[0]


def test_what_a_tiny_run_prints_is_shown_and_logged_as_it_comes(tmp_path, capsys, monkeypatch):
    def train(observed, overrides):
        say("step 1/4")
        notice("a worker is compiling")
        assert capsys.readouterr() == ("", "    step 1/4\n    note: a worker is compiling\n")
        assert (observed.folder / "driver.log").read_text() == "step 1/4\nnote: a worker is compiling\n"
        raise RunError("a late fault")

    monkeypatch.setattr("megaflow.planning.rehearsal._train", train)
    assert run_tiny(tmp_path / "run", []).failure == "a late fault"
    assert "Traceback" in (tmp_path / "run/driver.log").read_text() and not capsys.readouterr().err


def test_each_problem_has_its_fix(doctor, tmp_path, monkeypatch):
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex/__init__.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "apex", raising=False)
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.4.0" if name == "sglang" else version(name))
    cards = [Card("Tesla V100", "a", (7, 0), 2**35, 0), Card("NVIDIA H100", "b", (9, 0), 80 * 2**30, 2**35, 1)]
    monkeypatch.setattr("megaflow.planning.doctor.survey_gpus", lambda: Survey(cards, "535.104.05"))
    monkeypatch.setenv("MEGAFLOW_INTERFACE", "absent0")
    status, text = doctor(tmp_path / "absent")
    assert status == 1
    for expected in [
        "problem sglang 0.4.0, but megaflow needs ==0.5.23 -> pip install 'sglang==0.5.23'",
        "problem driver 535.104.05 is too old for CUDA 13 -> install 580",
        "no bf16 -> use Ampere",
        "note GPU 1 NVIDIA H100, 32 of 80 GiB in use",
        "unrelated web toolkit -> pip uninstall apex",
        "MEGAFLOW_INTERFACE=absent0 has no address -> choose among",
        "problem disk cannot write to",
    ]:
        assert expected in text


@pytest.mark.parametrize(("capability", "is_noted"), [((8, 0), True), ((9, 0), False), ((12, 0), True)])
def test_a_card_without_a_grouped_product_gets_a_note(capability, is_noted):
    findings = _gpus(Survey([Card("a card", "a", capability, 80 * 2**30, 0)], "580.82.07"))
    assert ("MoE models" in [finding.subject for finding in findings]) == is_noted


@pytest.mark.parametrize(("capability", "is_noted"), [((8, 0), True), ((9, 0), False), ((10, 0), True)])
def test_a_card_without_flash_attention_4_gets_a_note(capability, is_noted):
    findings = _gpus(Survey([Card("a card", "a", capability, 80 * 2**30, 0)], "580.82.07"))
    assert ("attention" in [finding.subject for finding in findings]) == is_noted


def test_a_gpu_host_is_told_what_it_lacks(doctor, tmp_path, monkeypatch):
    card = Card("NVIDIA H100", "a", (9, 0), 80 * 2**30, 0)
    monkeypatch.setattr("megaflow.planning.doctor.survey_gpus", lambda: Survey([card], "580.82.07"))
    monkeypatch.setenv("PATH", "")
    (tmp_path / "infiniband/mlx5_0").mkdir(parents=True)
    monkeypatch.setattr("megaflow.planning.doctor._INFINIBAND", tmp_path / "infiniband")
    monkeypatch.setattr(resource, "getrlimit", lambda which: (2**16, 2**23))
    for name, text in {
        "transformer_engine-2.21.0.dist-info/METADATA": "Name: transformer-engine\nVersion: 2.21.0\n",
        "transformer_engine/__init__.py": "raise ImportError('undefined symbol: _ZN3c104cuda')",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, text = doctor()
    assert status == 1
    for expected in [
        "note nvidia-smi not on PATH",
        "problem C compiler Triton needs a C compiler",
        "problem CUDA kernel SGLang needs a C++20 compiler",
        "problem Transformer Engine 2.21.0 fails to import: ImportError: undefined symbol: _ZN3c104cuda -> uninstall",
        "note locked memory at most 8 MiB",
    ]:
        assert expected in text


@pytest.mark.slow
def test_the_wheel_alone_runs_the_checks_on_a_cpu(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "checkpoints", "build")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(tmp_path / "installed")
    runs = tmp_path / "it's a folder"
    runs.mkdir()
    variables = {"PYTHONPATH": tmp_path / "installed", "SGLANG_CACHE_DIR": tmp_path / "kernels", "HF_HUB_OFFLINE": "1"}
    script = "import megaflow.cli as cli; print(cli.__file__); raise SystemExit(cli.main(['doctor', '--run']))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=runs, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(str(tmp_path / "installed"))
    passed = {line[9:29].strip() for line in done.stdout.splitlines() if line.startswith("ok ")}
    checks = {f"{pools}: {check}" for pools in ("shared", "separate") for check in ("training", "sync", "gap")}
    assert checks | {"versions", "CUDA kernel", "save and resume"} <= passed
    assert not list(runs.iterdir())
