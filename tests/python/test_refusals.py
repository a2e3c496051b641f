"""What the Python interface refuses before Ray starts."""

import os
import subprocess
import sys
import threading

import datasets
import pytest

import megaflow
from megaflow import UserError

pytestmark = pytest.mark.quick

ROWS = [{"prompt": f"{number}+1=", "ground_truth": str(number + 1)} for number in range(4)]


def reward(data_source, solution_str, ground_truth):
    return len(solution_str)


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.setattr("megaflow.run.cluster.ray_session", lambda: pytest.fail("Ray was started"))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model.path": None}, "model.path is not set"),
        ({"actor.optim.lrr": 1}, "actor.optim.lr"),
        ({"actor": {"optim": {"lr": "fast"}}}, "actor.optim.lr=fast"),
        ({"custom.thing": object()}, "custom.thing should be text"),
        ({"actor.megatron.tensor_model_parallel_size": 7}, "tensor_model_parallel_size"),
        ({"rollout.max_model_len": 10**7}, "over the model's context"),
        ({"actor.router_replay.mode": "R3"}, "carry no routes"),
    ],
)
def test_a_cluster_with_a_wrong_key_is_refused(tiny, keys, cause):
    with pytest.raises(UserError, match=cause):
        megaflow.Cluster({"model.path": tiny()} | keys)


def test_arguments_in_the_wrong_place_are_named():
    with pytest.raises(UserError, match="config should be a dict"):
        megaflow.Cluster("some/model")
    with pytest.raises(UserError, match="keys come after it"):
        megaflow.train({"model.path": "some/model"})


@pytest.mark.parametrize(
    ("arguments", "keys", "cause"),
    [
        (dict(data=[*ROWS, "5+1="]), {}, r"data\[4\] should be a dict"),
        (dict(data=[*ROWS, {"prompt": {1, 2}}]), {}, r"data\[4\] cannot be saved as JSON: it holds a set"),
        (dict(data=[*ROWS, {"ground_truth": "2"}]), {}, r"data-\w+\.jsonl, line 5"),
        (dict(data=ROWS[:3]), {}, "over the 3 training rows"),
        (dict(data=datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))), {}, "give one split"),
        (dict(reward="exact_match"), {}, "reward should be a function"),
        (dict(reward=lambda text: 1), {}, "should take data_source, solution_str, ground_truth"),
        (dict(reward=lambda lock=threading.Lock(), **_: 1), {}, "cannot be sent to its workers"),  # noqa: B008
        ({}, {"data.train_files": "other.jsonl"}, "either data= or the key data.train_files"),
        ({}, {"reward.scorer": "exact_match"}, "either reward= or the key reward.scorer"),
        ({}, {"flow": "sft"}, "would not call it"),
        (dict(reward=None), {"reward.custom_reward_function.path": "<python>"}, "give it again"),
    ],
)
def test_a_refused_run_leaves_nothing(tiny, tmp_path, arguments, keys, cause):
    keys = keys | {"model.path": tiny(), "data.train_batch_size": 4, "trainer.default_local_dir": tmp_path / "a/run"}
    with pytest.raises(UserError, match=cause):
        megaflow.train(None, {"data.max_response_length": 4} | keys, **dict(reward=reward, data=ROWS) | arguments)
    assert not list(tmp_path.iterdir())


def test_a_recipe_loads_inside_the_callers_own_hydra_and_leaves_that_alone(tmp_path):
    import hydra

    from megaflow.config.load import load_config

    (tmp_path / "mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert load_config("quickstart", {"rollout": {"n": 3}, "actor.optim.betas": (0.5, 0.6)}).rollout.n == 3
        assert hydra.compose("mine").answer == 42


def test_importing_the_package_imports_nothing_large():
    subprocess.run([sys.executable, "-c", "import megaflow, sys; assert 'torch' not in sys.modules"], check=True)


PROGRAM = """
import abc, dataclasses, enum, re, typing
from megaflow.rewards.load import GivenFunction

WORDS = set("one two three four five".split())

class Kind(enum.Enum):
    RIGHT = 1

class Pair(typing.NamedTuple):
    left: int = 0

@dataclasses.dataclass
class Grader(abc.ABC):
    pattern: re.Pattern = re.compile("a+")

    @property
    def own(self):
        return Grader, Kind.RIGHT, Pair()

    def grade(self, text):
        return (text in WORDS or text in {"x", "y", "z"}) * WEIGHT

def reward(data_source, solution_str, ground_truth):
    return Grader().grade(solution_str)

print(GivenFunction(reward).record())
"""


def test_a_function_is_the_same_in_every_process_until_what_it_uses_changes():
    def record(hash_seed, source):
        command = [sys.executable, "-c", f"exec(compile({source!r}, 'cell-{hash_seed}', 'exec'))"]
        return subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": hash_seed})

    program = PROGRAM.replace("WEIGHT", "1")
    assert record("1", program) == record("2", f"\n{program}") != record("1", PROGRAM.replace("WEIGHT", "2"))
