"""The contract of a user's function, on real workers, and what is refused before they start."""

import random
import shutil
import sys
from contextlib import closing

import numpy as np
import pytest

from megaflow.algorithms.failures import FailureBudget
from megaflow.data.read.sparse import SparseDict
from megaflow.episode import Episode, Task, Trajectory
from megaflow.errors import RunError, UserError
from megaflow.scoring.rule import Rule
from megaflow.tracking.metrics import verdict_metrics
from tests.rewards.conftest import responses
from tests.support.chat import byte_tokenizer

ANSWERS = """
import numpy as np, random, signal, sys
def compute_score(data_source, solution_str, ground_truth, extra_info, scale):
    bonus = extra_info.pop("bonus")
    if solution_str == "alarm":
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(5), signal.alarm(0)
        print("a word from the function")
    return {
        "alarm": lambda: True,
        "rich": lambda: {"score": np.float32(scale * bonus), "pred": "x", "parts": {"style": np.int64(3)}},
        "dice": lambda: {"score": random.random(), "numpy": np.random.rand()},
        "torch": lambda: "torch" in sys.modules,
        "none": lambda: None,
        "nan": lambda: {"score": float("nan")},
        "text": lambda: "1",
        "bare": lambda: {"acc": 1},
    }[solution_str]()
"""


def test_a_null_in_parquets_extra_info_is_none_beside_verls_own_entries(function, start):
    source = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return extra_info["hint"] is None and extra_info["num_turns"] is None and extra_info == {"bonus": 2}
"""
    extra_info = SparseDict(bonus=2)
    extra_info.nulls = ("hint",)
    assert start(function(source)).score(responses("a").join(extra_info=[extra_info])).result()["score"] == 1


def test_signatures_return_forms_and_seeds(function, start, capsys):
    reward = start(function(ANSWERS, "reward.custom_reward_function.reward_kwargs.scale=3"))
    scored = reward.score(responses("alarm", "rich", "rich", "torch")).result()
    rich = {"score": 6.0, "pred": "x", "parts/style": 3}
    assert scored["verdict"] == [{"score": 1.0, "acc": 1.0}, rich, rich, {"score": 0.0, "acc": 0.0}]
    assert scored["score"].tolist() == [1, 6, 6, 0] and "token_scores" not in scored
    counts = {"reward/timeouts": 0, "reward/errors": 0}
    assert verdict_metrics(scored["verdict"]) == {"reward/acc/mean": 0.5, "reward/parts/style/mean": 3} | counts
    assert "a word from the function" in capsys.readouterr().err

    dice = responses(*["dice"] * 6)
    thrown = reward.score(dice).result()["verdict"]
    assert len({value for verdict in thrown for value in verdict.values()}) == 12
    assert reward.score(dice.select([4, 1])).result()["verdict"] == [thrown[4], thrown[1]]

    for text in "none", "nan", "text", "bare":
        with pytest.raises(RunError, match=r"returned .* for rows\.jsonl, line 2; .*finite number"):
            reward.score(responses("alarm", text)).result()


def test_an_async_functions_calls_overlap_and_are_cancelled_when_late(function, start):
    source = """
import asyncio
everyone = asyncio.Barrier(5)
async def judge(data_source, solution_str, ground_truth):
    await (asyncio.sleep(1000) if solution_str == "late" else everyone.wait())
    return solution_str == ground_truth
"""
    reward = start(function(source, "reward.custom_reward_function.name=judge", "reward.timeout_s=1"))
    scored = reward.score(responses("7", "late", "8", "7", "7", "7")).result()
    assert scored["score"].tolist() == [1, 0, 0, 1, 1, 1]
    assert [verdict.get("reward_failure") for verdict in scored["verdict"]] == [None, "timeout", *[None] * 4]


def test_the_overlong_penalty_and_the_score_of_a_cut_off_response(function, start):
    penalty = "reward.reward_kwargs={max_resp_len:8,overlong_buffer_cfg:{enable:true,len:4,penalty_factor:2,log:true}}"
    reward = start(function(None, "reward={scorer:last_number,truncated_score:-5,reward_manager:{name:dapo}}", penalty))
    scored = reward.score(responses("7", "xx7", "xxx7", "xxxxxx8", "xxxxxxx7", cut_off=[4])).result()
    assert scored["score"].tolist() == [1, 1, 1 - 2 * 1 / 4, 0 - 2 * 4 / 4, -5]  # the end token counts
    assert [verdict["acc"] for verdict in scored["verdict"]] == [1, 1, 1, 0, 0]
    assert [verdict["overlong"] for verdict in scored["verdict"]] == [False, False, True, True, True]


def test_workers_need_neither_the_file_nor_those_that_it_imports(function, start, tmp_path):
    helper = f"rules_{random.getrandbits(32)}"
    (tmp_path / f"{helper}.py").write_text("POINTS = 4")
    checked = function(f"\ufeffimport {helper}\r\ndef compute_score(**row): return {helper}.POINTS  # 分")
    shutil.rmtree(tmp_path)
    sys.path.remove(str(tmp_path))
    assert start(checked).score(responses("a")).result()["score"].tolist() == [4]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("source", "override", "cause"),
    [
        ("def other(): pass", "", "no function 'compute_score'"),
        ("def compute_score(text): pass", "", "should take data_source"),
        ("\nimport absent_module", "", "line 2 fails on import: ModuleNotFoundError"),
        ("def (", "", "SyntaxError"),
        (
            "def compute_score(data_source, solution_str, ground_truth): pass",
            "custom_reward_function.reward_kwargs.scale=1",
            "unexpected keyword argument 'scale'",
        ),
        (None, "reward_manager.name=prime", "one of naive, dapo, batch"),
        (None, "reward_manager.name=batch", "needs a function of lists"),
        (None, "reward_manager.source=importlib", "go together"),
        (None, "reward_kwargs.scale=1", "takes only max_resp_len"),
        (None, "reward_kwargs.overlong_buffer_cfg={enable:true,len:513}", "from 1 to the longest response's 512"),
    ],
)
def test_a_bad_reward_is_explained(function, source, override, cause):
    with pytest.raises(UserError, match=cause):
        function(source, *[f"reward.{override}"] * bool(override))


@pytest.mark.parametrize("has_special_tags", [False, True])
@pytest.mark.parametrize(
    ("prompt", "response", "score"),
    [
        ("Q<think>\n", r"Maybe \boxed{42}, but", 0),
        ("Q<think>\n", r"Yes</think>\boxed{42}<|stop|>", 1),
        ("Q", r"<think>\boxed{42}</think>I give up<|stop|>", 0),
        ("Use <think> tags.<think></think>", r"\boxed{42}<|stop|>", 1),
    ],
)
def test_sampled_reasoning_is_never_taken_for_an_answer(
    function, deployment, has_special_tags, prompt, response, score
):
    tokenizer = byte_tokenizer("")
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=has_special_tags)
    row = Trajectory(np.array(tokenizer.encode(prompt)), np.array(tokenizer.encode(response)))
    episode = Episode(Task(0, row.prompt, 0, data_source="lighteval/MATH", ground_truth=42), [row])
    with closing(Rule(function(), tokenizer, deployment)) as rule:
        verdicts, _ = rule.score([[episode]], FailureBudget(1), None, is_whole=True)
    assert verdicts[episode.id]["score"] == score
