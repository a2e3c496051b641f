"""No built-in scorer runs what a model wrote."""

import builtins
import json

import pytest
from reasoning_gym.factory import DATASETS

from megaflow.cli import main
from megaflow.data.files import read_rows
from megaflow.rewards.answers.scorers import SCORERS

# It leaves a mark if it is run, whether by `eval` or by one of SymPy's parsers.
CODE = "__import__('builtins').marks.append(7)"
FORMS = "%s", "[%s]", "[[%s]]", "1 + %s", "x = %s", r"\text{%s}", r"\variable{%s}", r"f(%s)", r"\{%s, 2\}", "(%s, 2)"


@pytest.fixture
def marks(monkeypatch):
    monkeypatch.setattr(builtins, "marks", [], raising=False)
    return builtins.marks


def truth_of(task):
    (row,) = read_rows("data.train_files", f"reasoning_gym:{task}?size=1")
    return row.columns["reward_model"]["ground_truth"]


@pytest.mark.quick
@pytest.mark.parametrize("task", ["countdown", "spiral_matrix", "polynomial_multiplication"])
def test_a_task_whose_scorer_would_is_refused_also_in_a_data_file(plan, tiny, tmp_path, capsys, task):
    status, said = plan(
        f"model.path={tiny()}", f"data.train_files=reasoning_gym:{task}?size=2", "data.truncation=left", as_json=False
    )
    assert status == 2 and "would run the model's answer" in said
    row = {"responses": ["<answer>1</answer>"], "data_source": "reasoning_gym/any", "label": truth_of(task)}
    (tmp_path / "in.jsonl").write_text(json.dumps(row) + "\n")
    assert main(["eval", f"data.path={tmp_path}/in.jsonl"]) == 2
    assert "would run the model's answer" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("task", sorted(set(DATASETS) - {"composite"}))
def test_each_task_is_refused_or_runs_nothing(marks, task):
    truth = truth_of(task)
    for form in FORMS:
        try:
            SCORERS["reasoning_gym"].judge(f"<answer>{form % CODE}</answer>", truth)
        except Exception as error:  # a refusal, or a scorer that cannot read such an answer
            print(error)
    assert not marks


@pytest.mark.quick
@pytest.mark.parametrize("scorer", sorted(set(SCORERS) - {"reasoning_gym"}))
def test_the_other_scorers_run_nothing(marks, scorer):
    for form in FORMS:
        for truth in "5", "x + 1" if "math" in scorer else "6":
            assert SCORERS[scorer].judge(SCORERS[scorer].form % (form % CODE), truth)[0] == 0
    assert not marks
