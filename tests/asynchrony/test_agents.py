"""Agents in runs that sample ahead: slow episodes, resuming among them, and a worker that dies."""

import json
import time

import pytest

from tests.agents.support import HERMES, write
from tests.asynchrony.support import GAP, SEPARATE, STALENESS, Versions, one_epoch, trained_batches, trained_rows
from tests.support.chat import save_chat_model
from tests.support.runs import read_metrics, tiny_run

# The first prompt's tool waits for the file "go". While the file "die" is there, the fourth prompt's ends its worker.
AGENT = """
    import asyncio, os, pathlib, zlib

    FOLDER = pathlib.Path({folder!r})

    async def solve(task, model):
        question = task.messages[0]["content"]
        first = await model.chat(task.messages, max_tokens=6)
        while question == "0?" and not (FOLDER / "go").exists():
            await asyncio.sleep(0.02)
        if question == "3?" and (FOLDER / "die").exists():
            (FOLDER / "die").unlink()
            os._exit(1)
        if question == "5?" and (FOLDER / "fail").exists():
            raise OSError("the sandbox is down")
        second = await model.chat([*task.messages, first.message, dict(role="user", content="More")], max_tokens=6)
        return zlib.crc32(second.text.encode()) % 3
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("talker"), HERMES, has_weights=True)


def keys(folder, steps, *more):
    agent = write(folder / "agent.py", AGENT.format(folder=str(folder)))
    own = [f"rollout.agent.function={agent}:solve", "reward.custom_reward_function.path=null", "rollout.n=2"]
    own += ["data={shuffle:false,max_response_length:80}", "algorithm.max_staleness=2", "actor.optim.lr=3e-3"]
    return [*one_epoch(folder, steps), *own, *more]


def after_sync(run, step, action):
    load_weights = run.rollout.load_weights

    def then_act(actor):
        synced = load_weights(actor)
        if run.step == step:
            synced.result()
            action()
        return synced

    run.rollout.load_weights = then_act


@pytest.mark.slow
def test_no_step_waits_for_a_slow_episode_until_it_would_be_too_old(shells, model, tmp_path):
    """The pool is shared, and the time for which it trains counts against no episode's limit."""

    def train_for_long():
        time.sleep(6)
        (tmp_path / "go").touch()

    with tiny_run(shells, model, tmp_path, *keys(tmp_path, 5, "rollout.agent.timeout_s=5")) as run:
        versions = Versions(run, tmp_path)
        batches = trained_batches(run)
        after_sync(run, 2, train_for_long)
        run.setup.flow(run)
    assert trained_rows(batches.values()) == list(range(10))
    assert max(versions.check(batch) for batch in batches.values()) > 0.01
    slow = batches[3].where(batches[3]["row"] == 0)
    assert len(slow.by_episode()) == 2 and slow["token_versions"].values.unique().tolist() == [0, 2]
    rows = read_metrics(tmp_path / "run")
    assert rows[2]["training/off_policy/trajectory_spans/max"] == 3
    assert all(row[STALENESS] <= 2 and row[GAP] < 1e-4 and not row["agent/failed_episodes"] for row in rows)


def test_dropped_groups_failed_episodes_and_a_dead_worker_are_counted(shells, model, tmp_path, capsys):
    (tmp_path / "die").touch()
    (tmp_path / "fail").touch()
    more = "algorithm.slow_groups=drop", "rollout.agent.max_failure_share=0.5", "trainer.total_training_steps=4"
    with tiny_run(shells, model, tmp_path, *keys(tmp_path, 5, SEPARATE, *more)) as run:
        batches = trained_batches(run)
        run.setup.flow(run)
    assert trained_rows(batches.values()) == [1, 2, 3, 4, 6, 7, 8], "0 is dropped, and 5 fails"
    rows = read_metrics(tmp_path / "run")
    assert [row["training/off_policy/evicted_samples"] for row in rows] == [0, 0, 2, 0]
    assert sum(row["agent/failed_episodes"] for row in rows) == 2 < sum(row["agent/reissued_episodes"] for row in rows)
    notes = capsys.readouterr().err
    assert "episodes start again, since their worker died" in notes and "the sandbox is down" in notes


@pytest.mark.slow
@pytest.mark.parametrize("bound", [2, 0])
def test_a_resume_trains_each_prompt_once_though_an_episode_was_in_flight(shells, model, tmp_path, bound):
    stopping = "trainer={stop_after_step:2,save_freq:1,max_actor_ckpt_to_keep:1}"
    with tiny_run(shells, model, tmp_path, *keys(tmp_path, 6, SEPARATE, stopping)) as run:
        versions = Versions(run, tmp_path)
        before = trained_batches(run)
        after_sync(run, 2, lambda: time.sleep(1))
        run.setup.flow(run)
    untrained = json.loads((tmp_path / "run/global_step_2/megaflow.json").read_text())["data"]["untrained"]
    assert 0 in untrained and sorted(untrained + trained_rows(before.values())) == list(range(10))
    assert not (tmp_path / "run/global_step_1").exists()

    (tmp_path / "go").touch()
    with tiny_run(shells, model, tmp_path, *keys(tmp_path, 6, SEPARATE, f"algorithm.max_staleness={bound}")) as run:
        versions.follow(run)
        after = trained_batches(run)
        run.setup.flow(run)
    assert trained_rows([*before.values(), *after.values()]) == list(range(12))
    ages = [step - 1 - int(batch["weights_version"].min()) for step, batch in after.items()]
    assert ages[0] == max(ages) == bound, "a finished group of the first weights is kept, if the bound allows it"
    if bound:
        assert [row[STALENESS] for row in read_metrics(tmp_path / "run")[2:]] == ages
        assert max(versions.check(batch) for batch in after.values()) > 0.01
