import itertools
from collections import Counter
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaflow.rewards.tally import Tally
from megaflow.run.validation import validation_metrics

pytestmark = pytest.mark.quick


def verdict(answer):
    return {"score": float(answer == "right"), "acc": float(answer == "right"), "pred": answer}


@given(st.lists(st.lists(st.sampled_from(["right", "a", "b", None]), min_size=5, max_size=6), min_size=1, max_size=4))
def test_pass_at_k_and_the_majority_equal_plain_counting(prompts):
    tally = Tally()
    for answers in prompts:
        tally.add(list(map(verdict, answers)))
    assert {1, 2, 4, min(map(len, prompts))} == set(tally.passes())
    for k, chance in tally.passes().items():
        drawn = [fmean("right" in draw for draw in itertools.combinations(answers, k)) for answers in prompts]
        assert chance == pytest.approx(fmean(drawn))

    def wins(answers):
        votes = Counter(filter(None, answers))
        return fmean([answer == "right" for answer in votes if votes[answer] == max(votes.values())] or [0])

    assert tally.majority()[1] == pytest.approx(fmean(map(wins, prompts)))
    assert tally.means()["score"] == pytest.approx(fmean(answers.count("right") / len(answers) for answers in prompts))


def test_validation_is_by_source_and_a_failed_call_is_not_right():
    failed = {"score": 1.0, "reward_failure": "timeout"}
    verdicts = [*map(verdict, ["right", "a", "right", "right"]), verdict("a"), failed, {"score": 3}, {"score": 0}]
    assert validation_metrics(["sums"] * 6 + ["style"] * 2, verdicts, 2) == pytest.approx(
        {
            "val-core/sums/acc/mean@2": 3 / 6,
            "val-core/sums/acc/pass@2": 2 / 3,
            "val-core/sums/acc/maj@2": 1.5 / 3,
            "val-aux/sums/acc/pass@1": 3 / 6,
            "val-aux/sums/reward/mean@2": 4 / 6,
            "val-aux/sums/timeouts": 1,
            "val-aux/sums/errors": 0,
            "val-core/style/reward/mean@2": 1.5,
            "val-core/style/reward/pass@2": 1,
            "val-aux/style/reward/pass@1": 0.5,
            "val-aux/style/timeouts": 0,
            "val-aux/style/errors": 0,
        }
    )
