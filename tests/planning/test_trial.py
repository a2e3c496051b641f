"""`megaflow plan`'s trial of the reward."""

import json

import pytest

from megaflow.cli import main

pytestmark = pytest.mark.quick


@pytest.fixture
def plan(tiny, tmp_path, capsys):
    """The facts or the text of a plan for these rows, with a reward function's body if one is given."""

    def run(rows, *words, body=None, as_json=True):
        data = tmp_path / "rows.jsonl"
        data.write_text("".join(json.dumps({"prompt": "3+4="} | row) + "\n" for row in rows))
        keys = [f"model.path={tiny()}", f"data.train_files={data}", "data.train_batch_size=2"]
        keys += ["algorithm.adv_estimator=grpo", "rollout.n=2", "data.max_response_length=12"]
        if body:
            (tmp_path / "reward.py").write_text(f"def compute_score(solution_str, ground_truth, **row):\n    {body}\n")
            keys.append(f"reward.custom_reward_function.path={tmp_path / 'reward.py'}")
        capsys.readouterr()
        status = main(["plan", *keys, *words, *(["--json"] if as_json else [])])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out) if as_json else out + err

    return run


def row(source, truth):
    return {"data_source": source, "reward_model": {"ground_truth": truth}}


def results(facts):
    return [trial["result"] for trial in facts["reward_trial"]]


@pytest.mark.parametrize(
    ("source", "truth"),
    [
        ("openai/gsm8k", "3 + 4 = 7\n#### 1,007"),
        ("last_number", "3 + 4\nA: 7"),
        ("lighteval/MATH", r"It is $\boxed{\frac12}$."),
        ("math_dapo", r"\sqrt{2}"),
        ("math", r"10\%"),
        ("exact_match", "Hull"),
    ],
)
def test_the_right_response_scores_1_under_each_scorer(plan, source, truth):
    facts = plan([row(source, truth), row(source, ["3", "5"]), row(source, 7.0)])
    assert results(facts) == ["score 1", "score 0"] * 3


def test_a_users_function_gets_every_marker_and_one_of_a_list(plan):
    body = r"return all(form % 3 in solution_str for form in ('\\boxed{%d}', 'Answer: %d\n', '#### %d'))"
    facts = plan([row("toy", "3"), row("toy", ["3", "5"])], body=body)
    assert results(facts) == ["score 1", "score 0"] * 2
    assert not [note for note in facts["notes"] if "ground truth" in note]


def test_the_users_responses_are_tried_on_each_row(plan):
    rows = [row("math", 7), row("math", 8)]
    words = ["--response", r"\boxed{8}", "rollout.top_p=1", "--response", r"\boxed{\frac{1}}"]
    own = [trial for trial in plan(rows, *words)["reward_trial"] if not trial["is_made_up"]]
    failed = "score 0, since the parser failed"
    assert [trial["result"] for trial in own] == ["score 0", failed, "score 1", failed]
    assert "made-up responses and on yours" in plan(rows, *words, as_json=False)


def test_a_response_that_cannot_be_tried_is_reported(plan):
    facts = plan([], "data.train_files=null", "reward.scorer=math", "--response", "7")
    assert any("--response" in line for line in facts["skipped"])


def test_a_missing_truth_gets_a_note_however_late_its_row(plan):
    bare = {"id": 5, "final_answer": "7", "extra_info": {"solution": "3+4", "split": "train"}}
    facts = plan([row("toy", 7)] * 4 + [bare] * 2, body="return 0")
    (note,) = [note for note in facts["notes"] if "no ground truth" in note]
    for part in "2 of 6", "None", "rows.jsonl, line 5", "'label'", "data.ground_truth_key":
        assert part in note
    assert note.endswith("(perhaps 'final_answer', 'extra_info.solution')")
