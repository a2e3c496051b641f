"""`megaflow.train`, against the same run from files."""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest
import torch

import megaflow
from megaflow import RunError, UserError
from tests.support import oracle
from tests.support.runs import read_metrics, tiny_overrides, train

SECRET = "sk-planted0123456789abcdef"


def keys_and_rows(model, folder):
    """Return the keys of the tests' usual run, less its data and its reward, and the rows of that data."""
    words = [word for word in tiny_overrides(model, folder) if not word.startswith(("data.train_files", "reward."))]
    return words, [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]


def capitals(divisor, api_key=SECRET):
    def reward(data_source, solution_str, ground_truth):
        assert api_key and ground_truth == "7"
        return sum(character.isupper() for character in solution_str) / divisor

    return reward


def test_a_function_and_rows_train_as_their_files_do(shells, warm, tiny, tmp_path):
    from_files = train(shells, tiny(), tmp_path / "files")
    keys, rows = keys_and_rows(tiny(), tmp_path / "python")
    data = datasets.Dataset.from_list(rows[::-1]).select(range(7, -1, -1))
    random.seed(5)
    state = random.getstate()
    run = ThreadPoolExecutor(1).submit(megaflow.train, None, keys, reward=capitals(4), data=data).result()

    assert random.getstate() == state
    assert (run.folder, run.final) == (tmp_path / "python/run", tmp_path / "python/run/final")
    assert run.metrics == read_metrics(run.folder)
    assert [row["critic/score/mean"] for row in run.metrics] == [row["critic/score/mean"] for row in from_files]
    expected = oracle.load(tmp_path / "files/run/final").state_dict()
    torch.testing.assert_close(oracle.load(run.final).state_dict(), expected, atol=1e-5, rtol=0)
    assert not [path for path in run.folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]

    assert megaflow.train(None, keys, reward=capitals(4), data=data).metrics == run.metrics
    with pytest.raises(UserError, match="holds another run"):  # the source is the same, but not what it closes over
        megaflow.train(None, keys, reward=capitals(5), data=data)


def test_a_failing_reward_raises_and_the_next_call_resumes(warm, tiny, tmp_path):
    keys, rows = keys_and_rows(tiny(), tmp_path)
    megaflow.train(None, [*keys, "trainer.stop_after_step=1"], reward=capitals(4), data=rows)

    async def broken(data_source, solution_str, ground_truth):
        raise KeyError(f"no such account: {SECRET}")

    with pytest.raises(RunError, match="no such account") as failure:
        megaflow.train(None, keys, reward=broken, data=rows)
    assert SECRET not in str(failure.value)
    run = megaflow.train(None, keys, reward=capitals(4), data=iter(rows), val_data=rows[:2])
    assert [row["step"] for row in run.metrics] == [1, 2, 3] and run.final.is_dir()
    assert any(name.startswith("val-core/toy") for name in run.metrics[-1])


_IN_A_THREAD = """
import os, signal, sys, threading, psutil, megaflow

def use():
    with megaflow.Cluster({"model.path": sys.argv[1]}) as cluster:
        os.environ["SET_MEANWHILE"] = "kept"
        print(len(cluster.sampler.sample([[1, 2]], n=2, max_tokens=2).result()[0]), "samples")
        started.extend(psutil.Process().children(recursive=True))
        raise ZeroDivisionError

started = []
before = dict(os.environ)
thread = threading.Thread(target=use)
thread.start()
thread.join()
left = [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
assert len(started) > 3 and not left, left
assert os.environ["SET_MEANWHILE"] == "kept" and not [name for name in os.environ if name.startswith("RAY_AUTH")]
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
"""


@pytest.mark.slow
def test_a_cluster_in_a_thread_leaves_no_process_after_an_exception(tiny, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [sys.executable, "-c", _IN_A_THREAD, tiny()]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and "2 samples" in done.stdout, done.stderr
    assert "ZeroDivisionError" in done.stderr and not list(tmp_path.iterdir())
