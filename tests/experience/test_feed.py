"""The logic of the feed and of scoring, with no Ray and no engine."""

import threading

import pytest

from megaflow.algorithms.failures import ERROR, FAILURE, INFRASTRUCTURE
from megaflow.errors import RunError
from tests.experience.support import by_first_token, feed_in_memory, step_of

pytestmark = [pytest.mark.quick, pytest.mark.timeout(120)]

AHEAD = "algorithm.one_step_off_policy=true", "placement.pools={actor:1,rollout:1}"
FILTER = "algorithm.filter_groups={enable:true,max_num_gen_batches:3}"


def test_each_response_has_its_own_score_and_its_temperature(tiny, tmp_path):
    source, _ = feed_in_memory(tiny(), tmp_path, "rollout.temperature=0.5")
    batch = step_of(source, 1)
    assert batch["group"].tolist() == [group for group in range(4) for _ in range(4)]
    assert batch["score"].tolist() == [response[0] for response in batch["responses"].tolist()]
    assert set(batch["temperature"].tolist()) == {0.5} and len(set(batch["seed"].tolist())) == 16


def test_an_episode_is_scored_while_others_are_still_sampled(tiny, tmp_path):
    one_is_scored = threading.Event()

    def verdict_of(episode):
        one_is_scored.set()
        return by_first_token(episode)

    source, rollout = feed_in_memory(tiny(), tmp_path, *AHEAD, verdict_of=verdict_of)
    rollout.held.add(source.rows.peek(1)["prompts"].rows()[0].numpy().tobytes())
    source.sample_ahead(1)
    was_scored_early = one_is_scored.wait(30)
    rollout.release()
    assert was_scored_early and len(step_of(source, 1)) == 16


def test_sampling_ahead_gives_the_same_batches_and_asks_for_each_once(tiny, tmp_path):
    on_policy, _ = feed_in_memory(tiny(), tmp_path)
    ahead, rollout = feed_in_memory(tiny(), tmp_path, *AHEAD)
    for step in 1, 2, 3:
        assert step_of(ahead, step)["responses"].tolist() == step_of(on_policy, step)["responses"].tolist()
    assert len(rollout.requests) == 3 * 16 and ahead.carried() is None


def test_a_resumed_source_takes_what_was_sampled_ahead(tiny, tmp_path):
    unbroken, _ = feed_in_memory(tiny(), tmp_path, *AHEAD, "trainer.total_training_steps=2")
    step_of(unbroken, 1)
    resumed, rollout = feed_in_memory(tiny(), tmp_path, *AHEAD, "trainer.total_training_steps=2")
    resumed.rows.restore(unbroken.rows.state())
    resumed.restore(unbroken.carried(), 1)
    assert step_of(resumed, 2)["score"].tolist() == step_of(unbroken, 2)["score"].tolist()
    assert not rollout.requests


def test_a_truth_that_the_flow_changes_after_sampling_ahead_is_the_one_scored(tiny, tmp_path):
    source, _ = feed_in_memory(tiny(), tmp_path, *AHEAD, verdict_of=lambda each: {"score": int(each.task.ground_truth)})
    assert set(step_of(source, 1)["score"].tolist()) == {7}
    _, scores = source.sample(source.prompts_for(2).join(ground_truth=["3"] * 4), 2)
    assert set(scores.result()["score"].tolist()) == {3}


def test_dynamic_sampling_draws_until_the_groups_are_informative(tiny, tmp_path):
    def verdict_of(episode):
        return by_first_token(episode) if episode.task.origin[-1] in "1357" else {"score": 0.0}

    source, _ = feed_in_memory(tiny(), tmp_path, FILTER, "data.shuffle=false", verdict_of=verdict_of)
    batch = step_of(source, 1)
    assert batch["row"].tolist()[::4] == [0, 2, 4, 6] and batch["group"].tolist()[::4] == [0, 1, 2, 3]
    assert source.metrics == {"train/num_gen_batches": 2, "train/informative_ratio": 0.5}

    source, _ = feed_in_memory(tiny(), tmp_path, FILTER, verdict_of=lambda episode: {"score": 1.0})
    with pytest.raises(RunError, match="for each of 12 prompts, all responses scored the same"):
        step_of(source, 1)


def test_a_failure_ranks_last_and_an_outage_is_not_trained(tiny, tmp_path):
    def verdict_of(episode):
        failure = {0: ERROR, 1: INFRASTRUCTURE}.get(episode.task.number)
        return {"score": 0.0, FAILURE: failure} if failure else {"score": -float(episode.transcript[0])}

    source, _ = feed_in_memory(tiny(), tmp_path, verdict_of=verdict_of)
    batch = step_of(source, 1)
    assert batch["score"][0] < batch["score"][2:].min()
    assert [bool(tokens) for tokens in batch["response_mask"].sum()] == [True, False] + [True] * 14


def test_a_response_that_was_cut_off_gets_the_score_for_that(tiny, tmp_path):
    source, _ = feed_in_memory(tiny(), tmp_path, "data.max_response_length=2", "reward.truncated_score=-5")
    batch = step_of(source, 1)
    assert 0 < batch["truncated"].sum() < 16 and (batch["score"] == -5).tolist() == batch["truncated"].tolist()


def test_responses_of_weights_that_missed_an_update_are_refused(tiny, tmp_path):
    source, rollout = feed_in_memory(tiny(), tmp_path)
    source.actor.version = 1
    source.actor.update_steps = [0, 1]
    rollout.begin_step(2)
    with pytest.raises(RunError, match="stale weights, without an update of step 1"):
        step_of(source, 2)
