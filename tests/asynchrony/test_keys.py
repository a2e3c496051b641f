"""The keys of asynchronous training: verl's spellings, and what is refused before a run starts."""

import operator

import pytest

from megaflow.config.load import load_config, read_settings
from megaflow.errors import UserError
from tests.support.runs import tiny_setup

pytestmark = pytest.mark.quick

SEPARATE = "trainer.v1.trainer_mode=separate_async"
SHARED = "trainer.v1.trainer_mode=colocate_async"
OLDER = (
    "async_training.staleness_threshold=1.5 async_training.trigger_parameter_sync_step=4 "
    "async_training.require_batches=2 async_training.partial_rollout=False "
    "async_training.use_trainer_do_validate=False "
    "data.train_batch_size=0 data.gen_batch_size=1 actor_rollout_ref.actor.ppo_mini_batch_size=32 "
    "actor_rollout_ref.hybrid_engine=False rollout.total_rollout_steps=25600 "
    "trainer.nnodes=1 trainer.n_gpus_per_node=4 rollout.nnodes=1 rollout.n_gpus_per_node=4"
)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (SHARED, {"algorithm.max_staleness": 1, "algorithm.slow_groups": "wait", "placement.pools": {}}),
        (f"{SHARED} trainer.v1.colocate_async.num_warmup_batches=2", {"algorithm.max_staleness": 2}),
        (f"{SHARED} algorithm.max_staleness=3", {"algorithm.max_staleness": 3}),
        (
            f"{OLDER} algorithm.max_staleness=0 rollout.at_sync=recompute trainer.total_training_steps=7",
            {"algorithm.max_staleness": 0, "rollout.at_sync": "recompute", "trainer.total_training_steps": 7},
        ),
        (
            f"{SEPARATE} trainer.v1.sampler={{max_off_policy_threshold:4,max_off_policy_strategy:drop}} "
            "trainer.nnodes=2 "
            "actor_rollout_ref.rollout.nnodes=1 actor_rollout_ref.rollout.n_gpus_per_node=4 "
            "trainer.v1.separate_async.parameter_sync_step=4",
            {
                "algorithm.max_staleness": 4,
                "algorithm.slow_groups": "drop",
                "placement.pools": {"actor": [8, 8], "rollout": [4]},
                "trainer.nnodes": 3,
            },
        ),
        (
            OLDER,
            {
                "algorithm.max_staleness": 2,
                "rollout.at_sync": "restart",
                "data.train_batch_size": 256,
                "actor.ppo_mini_batch_size": 32,
                "data.gen_batch_size": None,
                "trainer.total_training_steps": 100,
                "placement.pools": {"actor": [4], "rollout": [4]},
            },
        ),
        (
            "trainer.v1.trainer_mode=sync trainer.v1.sampler.max_off_policy_threshold=8 rollout.nnodes=0",
            {"algorithm.max_staleness": 0},
        ),
    ],
)
def test_verls_asynchronous_trainers_are_mapped(typed, expected, capsys):
    config = load_config(None, typed.split())
    assert {key: operator.attrgetter(key)(config) for key in expected} == expected
    assert ("verl's asynchronous trainer is" in capsys.readouterr().err) == (
        "async" in typed and "staleness=3" not in typed
    )


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("trainer.v1.trainer_mode=async", "should be sync, colocate_async or separate_async"),
        (SEPARATE, "needs rollout.nnodes, or placement.pools"),
        ("rollout.nnodes=1", "rollout.nnodes needs trainer.v1.trainer_mode=separate_async"),
        (f"{SEPARATE} rollout.nnodes=1000000000", "over the limit"),
        (f"{SHARED} trainer.v1.sampler.max_off_policy_threshold=few", "should be a whole number"),
        (f"{SHARED} trainer.v1.sampler.max_off_policy_strategy=skip", "should be wait or drop"),
        ("async_training.staleness_threshold=-1", "at least 0"),
        (
            "async_training.require_batches=1 data.train_batch_size=0",
            "follows from actor.ppo_mini_batch_size: set that",
        ),
        ("trainer.v1.separate_async.hybrid_rollout.enable_switch=true", "cannot be had"),
        ("algorithm.max_staleness=-1", "algorithm.max_staleness=-1"),
        ("algorithm.max_staleness=0.5", "algorithm.max_staleness=0.5"),
    ],
)
def test_a_wrong_value_is_named(typed, words):
    assert words in "\n".join(read_settings(None, typed.split()).faults)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["algorithm.one_step_off_policy=true", "placement.pools={actor:1,rollout:1}"], "set only one"),
        (["rollout.at_sync=keep_cache"], "needs a pool for the rollout alone"),
        (["algorithm.max_staleness=1000", "rollout.n=2000"], "8008000 responses at once"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(tiny, tmp_path, keys, words):
    with pytest.raises(UserError, match=words):
        tiny_setup(tiny(), tmp_path, "algorithm.max_staleness=2", *keys)


def test_stale_tokens_are_corrected_for_in_one_way_or_the_other(tiny, tmp_path, capsys):
    setup = tiny_setup(tiny(), tmp_path, "algorithm.max_staleness=2")
    assert setup.config.algorithm.rollout_correction.bypass_mode and setup.engine.max_requests == 3 * 4 * 4
    weighted = tiny_setup(tiny(), tmp_path, "algorithm={max_staleness:2,rollout_correction:{rollout_is:token}}")
    assert not weighted.config.algorithm.rollout_correction.bypass_mode
    tiny_setup(tiny(), tmp_path, "algorithm.slow_groups=drop")
    assert "since algorithm.max_staleness is 0: algorithm.slow_groups" in capsys.readouterr().err
