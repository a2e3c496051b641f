import json
from collections import Counter
from pathlib import Path

import pytest

from megaflow.config.schema import Config
from megaflow.config.schema.reward import RewardConfig, RewardFunctionConfig
from megaflow.errors import RunError, UserError
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.scorers import gsm8k, last_number

SOLUTIONS = Path(__file__).parents[3] / "shared/data/gsm8k/model_solutions.jsonl"


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7 is not it, 8 is", 7, 0),
        ("It costs $1,250.50!", 1250.5, 1),
        ("42.0", 42, 1),
        ("42", "42.0", 1),
        ("12-5", 5, 1),
        ("so x = -5", "-5", 1),
        ("1,2,3", 3, 1),
        ("half is .5", 0.5, 1),
        ("none", 0, 0),
    ],
)
def test_last_number(response, truth, score):
    assert last_number(response, truth) == score


def test_gsm8k_needs_its_marker():
    assert [gsm8k(text, "1,000") for text in ("so #### 1000 eggs, 2 left", "1000", "#### 10")] == [1, 0, 0]


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="GSM8K's labelled solutions are not part of the repository")
def test_last_number_agrees_with_gsm8ks_published_labels():
    agreed = Counter()
    for row in map(json.loads, SOLUTIONS.read_text().splitlines()):
        truth = row["ground_truth"].rpartition("A:")[2]
        for answer in (value for value in row.values() if isinstance(value, dict)):
            agreed[last_number(answer["solution"], truth) == answer["is_correct"]] += 1
    assert agreed == {True: 1200}


@pytest.fixture
def function(tmp_path):
    def make(source, **options):
        (tmp_path / "mine.py").write_text(source)
        return RewardFunction(
            Config(reward=RewardConfig(None, RewardFunctionConfig(str(tmp_path / "mine.py"), **options)))
        )

    return make


def call(reward):
    return reward("rows.jsonl, line 3", "toy", "text", "truth", {"bonus": 2})


def test_verls_signatures_and_return_forms(function):
    plain = function("def compute_score(data_source, solution_str, ground_truth): return solution_str == 'text'")
    assert call(plain) == {"score": 1.0, "acc": 1.0}
    rich = "async def f(extra_info, scale, **rest): return {'score': scale * extra_info['bonus'], 'pred': 'x'}"
    assert call(function(rich, name="f", reward_kwargs={"scale": 3})) == {"score": 6.0, "pred": "x"}


def test_a_function_may_set_signal_handlers(function):
    source = "import signal\ndef compute_score(**row):\n    signal.signal(signal.SIGUSR1, signal.SIG_DFL)\n    return 1"
    assert call(function(source))["score"] == 1


@pytest.mark.parametrize("body", ["1 / 0", "None", "float('nan')", "'1'", "{'acc': 1}"])
def test_a_failure_or_a_non_number_names_the_row(function, body):
    with pytest.raises(RunError, match=r"rows\.jsonl, line 3"):
        call(function(f"def compute_score(**row): return {body}"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def other(): pass", "no function 'compute_score'"),
        ("def compute_score(text): pass", "should take data_source"),
        ("\nimport absent_module", "line 2 fails on import: ModuleNotFoundError"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_bad_reward_file_is_explained(function, source, cause):
    with pytest.raises(UserError, match=cause):
        function(source)
