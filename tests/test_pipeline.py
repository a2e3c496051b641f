"""`examples/pipeline.sh`, as it is written."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.runs import read_metrics


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_ppo_against_the_reward_model_makes_the_answers_terse(tmp_path):
    done = subprocess.run(
        ["examples/pipeline.sh", tmp_path], cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE
    )
    assert read_metrics(tmp_path / "reward_model")[-1]["val/accuracy"] > 0.9
    _, first, *_, last = read_metrics(tmp_path / "ppo")
    assert last["critic/score/mean"] > first["critic/score/mean"]
    rows = map(json.loads, (tmp_path / "responses.jsonl").read_text().splitlines())
    responses = [response for row in rows for response in row["responses"]]
    assert (
        sum("=" in response for response in responses) > 0.8 * len(responses) and b"test_score/addition" in done.stdout
    )
