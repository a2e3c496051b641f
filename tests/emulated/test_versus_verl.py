"""`benchmarks/versus_verl.py` runs megaflow and the real verl on the null GPU. verl is downloaded once."""

import json
import math

import pytest

from tests.emulated.launcher import ROOT, on_null_gpu

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2500)]


# At this size `long` is the same work as `short`. The agent has two turns of 2 tokens around an observation of 3.
@pytest.mark.parametrize(("work", "response_tokens", "turns"), [("short", 3, 2), ("135m", 3, 2), ("agent", 7, 4)])
def test_both_systems_sample_and_train_on_the_same_work(tmp_path, work, response_tokens, turns):
    command = ["python", "benchmarks/versus_verl.py", work, "--small", "--steps=1", f"--folder={tmp_path}"]
    printed = on_null_gpu(*command, timeout=2450, PYTHONPATH=str(ROOT))
    print(printed)
    assert "the null GPU" in printed and printed.count("times as fast as verl") == 1
    sides = json.loads((tmp_path / work / "sides.json").read_text())
    assert list(sides) == ["megaflow", "verl"]
    assert sides["megaflow"]["tokens"] == sides["verl"]["tokens"]
    for side in sides.values():
        assert (side["response_tokens"], side["turns"]) == (response_tokens, turns)
        assert all(side["seconds"][phase] > 0 for phase in ("sampling", "update", "sync"))
        assert 0 < side["gradient_norm"] < math.inf and side["log_prob_gap"] < 0.01
