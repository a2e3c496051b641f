"""Calls that hang, raise or take their worker down, and workers that are lost from outside."""

import os
import signal
import time

import psutil
import pytest

from megaflow.errors import RunError
from megaflow.tracking.metrics import verdict_metrics
from tests.rewards.conftest import responses

MOODY = """
import os, pathlib, re
def compute_score(data_source, solution_str, ground_truth):
    if solution_str == "hang":
        with open(pathlib.Path(__file__).with_name("hung"), "a") as file:
            print(os.getpid(), file=file)
        re.match("(a+)+b", "a" * 100)  # never gives up the GIL
    if solution_str == "crash":
        os._exit(1)
    return {"score": 1 / (solution_str != "raise"), "acc": 1, "pid": os.getpid()}
"""


def is_gone(pid, within_s=20):
    deadline = time.monotonic() + within_s
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


def test_three_endless_calls_among_eight_cost_only_their_own_scores(function, start, tmp_path, capsys):
    reward = start(function(MOODY, "reward={num_workers:2,timeout_s:2}"))
    scored = reward.score(responses("a", "hang", "b", "hang", "c", "d", "hang", "e")).result()
    assert scored["score"].tolist() == [1, 0, 1, 0, 1, 1, 0, 1]
    metrics = verdict_metrics(scored["verdict"])
    assert (metrics["reward/timeouts"], metrics["reward/errors"], metrics["reward/acc/mean"]) == (3, 0, 5 / 8)
    assert "timed out on 3 of 8 responses" in capsys.readouterr().err
    hung = list(map(int, (tmp_path / "hung").read_text().split()))
    assert len(hung) == 3 and all(map(is_gone, hung))
    assert reward.score(responses(*"abcdefgh")).result()["score"].tolist() == [1] * 8


def test_exceptions_are_counted_until_they_pass_their_share(function, start):
    reward = start(function(MOODY, "reward={max_error_share:0.25,failure_score:-1}"))
    scored = reward.score(responses("a", "raise", "b", "c", "d", "crash", "e", "f")).result()
    assert scored["score"].tolist() == [1, -1, 1, 1, 1, -1, 1, 1]
    assert verdict_metrics(scored["verdict"])["reward/errors"] == 2
    stop = r"on 2 of 4 .*reward.max_error_share=0.25.*rows.jsonl, line 1:\nTraceback(.|\n)*mine.py(.|\n)*ZeroDivision"
    with pytest.raises(RunError, match=stop):
        reward.score(responses(*["raise"] * 4)).result()


@pytest.mark.slow
def test_a_worker_that_is_killed_or_frozen_from_outside_is_replaced(function, start):
    reward = start(function(MOODY, "reward={num_workers:1,timeout_s:1}"))
    pids = [reward.score(responses("a")).result()["verdict"][0]["pid"]]
    for blow in signal.SIGKILL, signal.SIGSTOP:
        os.kill(pids[-1], blow)
        scored = reward.score(responses("a", "b", "c")).result()
        assert scored["score"].tolist() == [1, 1, 1]
        pids.append(scored["verdict"][0]["pid"])
    reward.rule.close()
    assert len(set(pids)) == 3 and all(map(is_gone, pids))


def test_a_worker_that_cannot_load_the_function_stops_the_run(function, start):
    source = f"import os\nassert os.getpid() == {os.getpid()}, 'only here'\ndef compute_score(**row): return 1"
    with pytest.raises(RunError, match=r"a reward worker could not start(.|\n)*line 2 fails on import.*only here"):
        start(function(source)).score(responses("a")).result()


@pytest.mark.slow
def test_more_workers_start_when_calls_wait(function, start, tmp_path):
    source = """
import os, pathlib, time
def compute_score(**row):
    folder = pathlib.Path(__file__).parent
    (folder / f"{os.getpid()}.pid").touch()
    time.sleep(0.3 * (len(list(folder.glob("*.pid"))) < 2))
    return {"score": 1, "pid": os.getpid()}
"""
    reward = start(function(source))
    if reward.rule._pool.most_workers < 2:
        pytest.skip("needs two CPUs")
    reward.score(responses(*["a"] * 200)).result()
    assert len(list(tmp_path.glob("*.pid"))) >= 2


ENDS_ITS_CHILDREN = """
import multiprocessing, os, signal, subprocess, time
def compute_score(data_source, solution_str, ground_truth):
    forked, started = multiprocessing.Process(target=time.sleep, args=[20]), subprocess.Popen(["sleep", "20"])
    forked.start()
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)  # as Slurm sends to every process of a job that it preempts
    forked.terminate(), started.terminate()
    forked.join()
    return forked.exitcode == started.wait() == -signal.SIGTERM
"""


def test_a_worker_outlives_sigterm_but_its_children_do_not(function, start):
    reward = start(function(ENDS_ITS_CHILDREN, "reward.timeout_s=5"))
    assert reward.score(responses("a")).result()["score"].tolist() == [1.0]


FORKING = """
import os, sys
def compute_score(data_source, solution_str, ground_truth):
    if not (child := os.fork()):
        sys.exit(len(solution_str))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


@pytest.mark.parametrize("source", [FORKING, FORKING.replace("def ", "async def ")], ids=["plain", "async"])
def test_a_forked_child_that_exits_ends_there(function, start, source):
    reward = start(function(source, "reward={num_workers:1,timeout_s:3}"))
    assert reward.score(responses("a", "bcd", "ef")).result()["score"].tolist() == [1, 3, 2]


def test_what_a_reward_prints_is_escaped_and_capped(function, start, capsys):
    source = "compute_score = lambda **_: print(chr(27) + '[2J' + 'x' * 10**6) or 1"
    start(function(source)).score(responses(*"abcd")).result()
    shown = capsys.readouterr().err
    assert "\x1b" not in shown and shown.startswith(r"\x1b[2Jxxx") and len(shown) < 25_000
    assert shown.count("the rest is not shown") == 1
