"""Reward files as they are written for verl and for slime, unedited."""

import pytest

from megaflow.errors import UserError
from megaflow.rewards.service.worker import Caller
from tests.rewards.conftest import TOKENIZER, responses
from tests.rewards.support import OLDER, call_here
from tests.support.runs import REWARD, tiny_overrides

OF_VERL = """
from verl.utils.reward_score import default_compute_score, gsm8k, math_dapo
from verl.utils.reward_score.math_reward import is_equiv, last_boxed_only_string, remove_boxed

def compute_score(data_source, solution_str, ground_truth):
    box = last_boxed_only_string(solution_str)
    return {
        "score": gsm8k.compute_score(solution_str, ground_truth, format_score=0.1),
        "number": gsm8k.extract_solution(solution_str, "flexible"),
        "dapo": math_dapo.compute_score(solution_str, ground_truth)["score"],
        "boxed": bool(box) and is_equiv(remove_boxed(box), ground_truth),
        "default": default_compute_score("openai/gsm8k", solution_str, ground_truth),
    }
"""
MANAGERS_IMPORTS = """
from verl import DataProto
from verl.utils.reward_score import default_compute_score
from verl.workers.reward_manager import register
from verl.workers.reward_manager.abstract import AbstractRewardManager
"""
OF_SLIME = """
from slime.utils.types import Sample

async def compute_score(args, sample: Sample, **kwargs):
    is_right = sample.response == sample.label and sample.status == Sample.Status.COMPLETED
    seen = f"{sample.prompt} {len(sample.tokens)} {sample.response_length}"
    return {"total": is_right * args.scale * sample.metadata["bonus"], "seen": seen}
"""


@pytest.mark.quick
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("#### 1,000", [1, "1000", -1, False, 1]),
        ("#### 8", [0.1, "8", -1, False, 0]),
        ("\\boxed{1000}\nAnswer: 1000", [0, "1000", 1, True, 0]),
    ],
)
def test_verls_scorers_keep_their_arguments_and_scales(function, response, expected):
    (verdict,) = Caller(function(OF_VERL), TOKENIZER).run([("toy", response, "1000", {}, 0)], lambda index: None)
    assert list(verdict.values()) == expected


@pytest.mark.quick
def test_a_manager_keeps_its_imports(function):
    source = "def compute_score(data_source, solution_str, ground_truth): return len(solution_str)"
    reward = function(source, "reward.reward_manager.name=mine", manager=MANAGERS_IMPORTS + OLDER)
    assert call_here(reward, "7", "123") == call_here(function(source, manager=OLDER), "7", "123")


@pytest.mark.quick
def test_a_part_of_verl_that_is_not_supplied_is_named(function):
    with pytest.raises(UserError, match=r"line 1 fails on import.*prime_code"):
        function("from verl.utils.reward_score import prime_code")


def test_slimes_reward_gets_its_args_and_its_sample(function, start):
    reward = start(function(OF_SLIME, "reward.custom_reward_function.reward_kwargs={scale:3,reward_key:total}"))
    scored = reward.score(responses("7", "88", "7", cut_off=[2])).result()
    assert scored["score"].tolist() == [6, 0, 0]
    assert [verdict["seen"] for verdict in scored["verdict"]] == [" 3 2", "0 5 3", "00 4 1"]


@pytest.mark.quick
def test_slimes_reward_of_a_group_is_refused(function):
    with pytest.raises(UserError, match="one sample at a time"):
        function("async def compute_score(args, samples): return [0] * len(samples)")


@pytest.mark.quick
def test_plan_says_when_a_file_gets_our_scorers_in_the_place_of_verls(plan, tiny, tmp_path):
    keys = tiny_overrides(tiny(), tmp_path)
    assert "megaflow's scorers" not in str(plan(*keys)[1]["notes"])
    (tmp_path / "reward.py").write_text("from verl.utils.reward_score import gsm8k\n" + REWARD)
    assert "megaflow's scorers" in str(plan(*keys)[1]["notes"])
