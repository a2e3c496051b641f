import importlib.metadata
import sys

import pytest

from megaflow.cli import main
from megaflow.tracking.gpus import Card, Survey


@pytest.fixture
def doctor(capsys, tmp_path):
    def run(folder=tmp_path):
        status = main(["doctor", str(folder)])
        return status, " ".join(capsys.readouterr().out.split())

    return run


def test_this_environment_is_ready(doctor):
    status, text = doctor()
    assert status == 0 and "megatron-core 0.21.0" in text and "GiB free in /dev/shm" in text and "problem" not in text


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
