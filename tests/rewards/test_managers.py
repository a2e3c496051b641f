"""Managers as they are written for verl, with nothing but their verl imports removed."""

from pathlib import Path

import pytest
import torch

from megaflow.config.load import load_config
from megaflow.errors import RunError, UserError
from megaflow.rewards.load import load_reward
from megaflow.rewards.service.worker import Caller
from megaflow.rewards.verdicts import WholeBatch
from tests.rewards.conftest import responses
from tests.rewards.support import OLDER, call_here
from tests.support.models import tiny_tokenizer

CURRENT = """
class Mine(RewardManagerBase):
    async def run_single(self, data: DataProto):
        ids = data[0].batch["responses"][: data[0].batch["response_mask"].sum()]
        text = await self.loop.run_in_executor(None, lambda: self.tokenizer.decode(ids, skip_special_tokens=True))
        score = await self.compute_score(data_source="", solution_str=text, ground_truth="7", extra_info={})
        return {"reward_score": score * self.config.reward.reward_kwargs.scale, "reward_extra_info": {"acc": score}}
"""
MATCHES = "async def compute_score(data_source, solution_str, ground_truth): return solution_str == ground_truth"


def test_the_older_interface_by_the_response_and_by_the_token(function, start):
    keys = "reward={scorer:last_number,reward_manager:{source:importlib,name:Mine},reward_kwargs:{tip:0.25}}"
    reward = start(function(None, keys, "reward.truncated_score=-1", manager=OLDER))
    scored = reward.score(responses("7", "is8", "so7")).result()
    assert scored["score"].tolist() == [1, 0, 1] and "token_scores" not in scored
    assert [verdict["seen"] for verdict in scored["verdict"]] == ["<s>sums", "<s>0sums", "<s>00sums"]

    scored = reward.score(responses("it7", "7", "t7", cut_off=[2])).result()
    assert scored["token_scores"].tolist() == [[0, 0.25, 0, 1], [0, 1], [0, -1]]
    assert scored["token_scores"].values.dtype == torch.float32 and scored["score"].tolist() == [1.25, 1, -1]
    with pytest.raises(RunError, match=r"nan.* for rows\.jsonl, line 2"):
        reward.score(responses("7", "nan")).result()


@pytest.mark.quick
@pytest.mark.usefixtures("event_loop_here")
def test_other_forms_of_manager(function):
    verdicts = call_here(function(MATCHES, "reward.reward_kwargs.scale=3", manager=CURRENT), "7", "88")
    assert verdicts == [{"score": 3, "acc": True}, {"score": 0, "acc": False}]
    assert [verdict["score"] for verdict in call_here(function(MATCHES, manager=OLDER), "7", "88")] == [1, 0]

    ranks = "class Ranks:\n    def __call__(self, data): return data.batch['response_mask'].sum(1).argsort()"
    assert call_here(function(manager=ranks), "aaa", "a") == [{"score": 1}, {"score": 0}]
    assert "the shape (1,) for" in call_here(function(manager=ranks + "[:1]"), "aaa", "a").detail

    example = (Path(__file__).parents[2] / "examples/token_manager.py").read_text()
    shipped = function(None, "reward={scorer:last_number,reward_kwargs:{repeat_cost:0.5}}", manager=example)
    assert call_here(shipped, "xx7", "8") == [
        {"score": 0.5, "repeats": 1, "token_scores": [0, -0.5, 0, 1]},
        {"score": 0, "repeats": 0},
    ]


def test_the_batch_manager_passes_lists(function, start):
    source = """
def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
    longest = max(map(len, solution_strs))
    return [info["bonus"] * len(text) / longest for text, info in zip(solution_strs, extra_infos)]
"""
    reward = start(function(source, "reward.reward_manager.name=batch"))
    assert reward.score(responses("x", "xxxx", "xx")).result()["score"].tolist() == [0.5, 2, 1]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("manager", "override", "cause"),
    [
        (OLDER, "reward_manager.name=Other", "should name one class .* which has Mine"),
        ("x = 1", "scorer=gsm8k", "which has none"),
        (OLDER, "reward_kwargs.tips=1", "unexpected keyword argument 'tips'"),
    ],
    ids=["name", "no class", "argument"],
)
def test_a_bad_manager_is_explained(function, manager, override, cause):
    with pytest.raises(UserError, match=cause):
        function(None, f"reward.{override}", manager=manager)


@pytest.mark.quick
def test_a_manager_may_run_its_own_event_loop_and_pickle_its_function(tmp_path):
    (tmp_path / "manager.py").write_text("""
import asyncio, pickle

class Mine:
    def __init__(self, compute_score):
        self.score = pickle.loads(pickle.dumps(compute_score))

    def __call__(self, data):
        assert not get_event_loop().is_closed()
        return asyncio.run(asyncio.sleep(0, [self.score("last_number", "7", 7)]))
""")
    reward = load_reward(load_config(None, [f"reward.reward_manager.module.path={tmp_path / 'manager.py'}"]))
    caller, batch = Caller(reward, tiny_tokenizer()), WholeBatch([("", "7", 7, {}, None)], [[1]], [[2]], [{}])
    assert [caller.run([batch], lambda index: None) for _ in range(2)] == [[[{"score": 1.0}]]] * 2
