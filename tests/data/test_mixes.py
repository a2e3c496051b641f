"""Mixes, curricula and generated tasks, without an engine."""

import json
import os
import subprocess
import sys
from collections import Counter

import pyarrow.parquet
import pytest
import reasoning_gym
import torch

from megaflow.batch import Batch
from megaflow.config.load import load_config
from megaflow.config.schema.data import DataConfig
from megaflow.data.files import read_rows
from megaflow.data.output import Output
from megaflow.errors import UserError
from megaflow.experience.rows import RowStream
from megaflow.jobs.submit import write_bundle
from megaflow.rewards.answers.scorers import SCORERS
from tests.data.support import THREE_TO_ONE, write_mix
from tests.support.runs import tiny_setup

pytestmark = pytest.mark.quick

OWN = """
class Mine:
    def __init__(self, rows, state, config):
        self.state = state
    def next_row(self, usual):
        return %s
    def observe(self, results):
        self.state[%s] = results[0].row
"""


@pytest.fixture
def stream(tiny, tmp_path):
    def make(*keys, after=None):
        setup = tiny_setup(tiny(), tmp_path, write_mix(tmp_path / "mix.jsonl"), *keys)
        rows = RowStream(setup.inputs.train, "", setup.config)
        if after:
            rows.restore(json.loads(json.dumps(after.state())))
        return rows

    return make


def steps(rows, count, solved=()):
    drawn = []
    for _ in range(count):
        responses = rows.draw().repeat(2)
        scores = [
            float(row in solved or sample == 0)
            for row, sample in zip(*responses.only("row", "sample").columns.values(), strict=True)
        ]
        rows.observe(responses, responses.join(score=torch.tensor(scores), verdict=[{}] * len(scores)))
        rows.end_step()
        drawn += responses["row"][::2].tolist()
    return drawn


def test_a_mix_is_exact_in_every_four_rows_and_goes_through_each_source(stream):
    drawn = steps(stream(THREE_TO_ONE), 19)
    assert all(sum(row < 5 for row in drawn[first : first + 4]) == 3 for first in range(len(drawn) - 3))
    assert sorted(row for row in drawn if row >= 5) == list(range(5, 24))
    small = [row for row in drawn if row < 5]
    assert sorted(small[:5]) == sorted(small[5:10]) == list(range(5)) and small[:5] != small[5:10]


def test_a_mix_resumes_exactly_with_another_batch_size_and_takes_new_weights(stream):
    whole = steps(stream(THREE_TO_ONE), 12)
    first = stream(THREE_TO_ONE, "data.train_batch_size=5")
    assert steps(first, 2) + steps(stream(THREE_TO_ONE, "data.train_batch_size=2", after=first), 19) == whole
    even = steps(stream("data.source_weights={openai/gsm8k:0.1,v1.5:0.1}", after=first), 5)
    assert sum(row < 5 for row in even) == 10
    assert not set(whole[:10]) & {row for row in even if row >= 5}


def test_examples_are_mixed_too_and_every_source_needs_a_weight(stream):
    rows = stream(THREE_TO_ONE, "flow=sft", "data.shuffle=false")
    assert rows._order.draw() == [0, 1, 5, 2]
    with pytest.raises(UserError, match=r"lacks the data source\(s\) 'v1.5'"):
        stream("data.source_weights={openai/gsm8k:3}")


def test_a_solved_prompt_misses_its_next_turns_also_through_a_resume(stream):
    keys = ["data={curriculum:rest_solved,rest_turns:2}"]
    solved = range(12)
    whole = steps(stream(*keys), 24, solved)
    counts = Counter(whole)  # six passes: the solved rows come in the first and the fourth
    assert {counts[row] for row in solved} == {2} and {counts[row] for row in range(12, 24)} == {6}
    first = stream(*keys)
    assert steps(first, 7, solved) + steps(stream(*keys, after=first), 17, solved) == whole
    assert len(steps(stream(*keys), 12, range(24))) == 48  # with all of them solved, it still ends


def test_what_was_peeked_at_is_drawn_whatever_is_learned_since(stream):
    rows = stream("data={curriculum:rest_solved,train_batch_size:24}")
    ahead = rows.peek(2)["row"].tolist()
    assert steps(rows, 2, range(12)) == ahead


@pytest.mark.parametrize(
    ("parts", "cause"),
    [(("-1", "'last'"), "chose -1"), (("None", "'last'"), "chose None"), (("usual()", "1"), "keys are text")],
)
def test_a_wrong_curriculum_is_told_so(stream, tmp_path, parts, cause):
    (tmp_path / "mine.py").write_text(OWN % parts)
    with pytest.raises(UserError, match=cause):
        steps(stream(f"data.curriculum={tmp_path / 'mine.py'}:Mine"), 1)


@pytest.mark.parametrize("task", ["chain_sum", "rearc", "knights_knaves"])
def test_a_generated_problem_is_scored_as_its_own_task_would(task):
    problems = reasoning_gym.create_dataset(task, seed=0, size=3)
    for row, entry in zip(read_rows("data.train_files", f"reasoning_gym:{task}?size=3"), problems, strict=True):
        assert row.columns["prompt"][0]["content"].startswith(entry["question"].rstrip())
        truth = row.columns["reward_model"]["ground_truth"]
        judge = SCORERS["reasoning_gym"].judge
        assert judge(f"<answer>0</answer> No: <answer> {entry['answer']} </answer>", truth)[0] == 1
        assert judge(f"<answer>{entry['answer']}x</answer>", truth)[0] == problems.score_answer(
            f"{entry['answer']}x", entry
        )
        assert judge(f"<think><answer>{entry['answer']}</answer></think>{entry['answer']}", truth) == (0, None)


def test_a_task_that_goes_through_sets_gives_the_same_problems_in_every_process():
    code = "from megaflow.data.files import read_rows; print(list(read_rows('k', 'reasoning_gym:ransom_note?size=9')))"
    printed = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(printed) == 1


def test_a_group_whose_episodes_have_all_failed_is_no_result(stream):
    rows = stream("data.curriculum=rest_solved")
    rows.observe(rows.draw().repeat(2).select([]), Batch())
    rows.end_step()
    assert rows.state()["curriculum"]["state"] == {"turns_left": {}}


def test_generated_rows_keep_their_columns_in_parquet(tmp_path):
    config = DataConfig(path="reasoning_gym:chain_sum?size=2", output_path=str(tmp_path / "out.parquet"))
    rows = [row.columns | {"n": 1} for row in read_rows("data.path", config.path)]
    Output(config, {"n": pyarrow.int64()}, overwrite=False).write(rows)
    assert pyarrow.parquet.read_table(config.output_path).to_pylist() == rows


@pytest.mark.parametrize("held_out", ["data.val_files", "data.path"])
def test_generated_rows_that_are_not_for_training_are_other_problems(held_out):
    train, validation = (
        {row.columns["prompt"][0]["content"] for row in read_rows(key, "reasoning_gym:chain_sum?size=50&min_digits=4")}
        for key in ("data.train_files", held_out)
    )
    assert len(train) == 50 and not train & validation


def test_a_submitted_job_names_its_generated_task_as_it_was_typed(tmp_path):
    write_bundle(load_config(None, ["data.train_files=reasoning_gym:chain_sum?size=2"]), tmp_path)
    assert load_config(str(tmp_path / "recipe.yaml")).data.train_files == ["reasoning_gym:chain_sum?size=2"]
