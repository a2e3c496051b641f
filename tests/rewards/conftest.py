import asyncio
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import torch

from megaflow.batch import Batch, Ragged
from megaflow.cluster.group import WorkerSettings
from megaflow.cluster.pools import Pools
from megaflow.cluster.role import Deployment
from megaflow.config.load import load_config
from megaflow.rewards.load import load_reward
from megaflow.scoring.rule import Rule
from megaflow.scoring.scorer import Scorer
from tests.support.models import BOS, EOS, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def responses(*texts, cut_off=()):
    """As the rollout gives them. Row n's prompt has n + 1 tokens."""
    rows = range(len(texts))
    tokens = [TOKENIZER.convert_tokens_to_ids(list(texts[row])) + [EOS] * (row not in cut_off) for row in rows]
    return Batch(
        prompts=Ragged.of([[BOS] + [3] * row for row in rows]),
        responses=Ragged.of(tokens),
        truncated=torch.tensor([row in cut_off for row in rows]),
        seed=torch.arange(len(texts)),
        origin=[f"rows.jsonl, line {row + 1}" for row in rows],
        raw_prompt=["0" * row for row in rows],
        data_source=["toy"] * len(texts),
        ground_truth=["7"] * len(texts),
        extra_info=[{"bonus": 2}] * len(texts),
        columns=[{"ability": "sums"}] * len(texts),
    )


@pytest.fixture
def function(tmp_path):
    """A RewardFunction from the source of a function, of a manager, or both."""

    def make(source=None, *overrides, manager=None):
        for key, name, text in ("custom_reward_function", "mine", source), ("reward_manager.module", "boss", manager):
            if text:
                (tmp_path / f"{name}.py").write_text(text)
                overrides = (f"reward.{key}.path={tmp_path / name}.py", *overrides)
        return load_reward(load_config(None, overrides))

    return make


@pytest.fixture(scope="package")
def deployment(ray_cluster, tmp_path_factory):
    with closing(Pools({"all": [1]}, "cpu")) as pools:
        yield Deployment(pools, {}, WorkerSettings("cpu", {}, tmp_path_factory.mktemp("logs")), torch.float32)


@pytest.fixture
def start(deployment):
    with ExitStack() as rewards:

        def start(function):
            rule = rewards.enter_context(closing(Rule(function, TOKENIZER, deployment)))
            scorer = Scorer(function.section, function.config, TOKENIZER, rule)
            return SimpleNamespace(score=scorer.unranked, rule=rule)

        yield start


@pytest.fixture
def event_loop_here():
    with closing(asyncio.new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        yield
        asyncio.set_event_loop(None)
