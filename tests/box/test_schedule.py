"""How `launch/gpu.sh` runs its parts. Here they are shell commands that meet through files, so no test is timed."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from gpu_box import ROOT
from gpu_box.__main__ import chosen_parts, exit_status, parts_to_run
from gpu_box.results import Result, Results
from gpu_box.schedule import PART_FOLDER, Part

# A schedule takes over its process's signals and children, so it gets a process of its own.
SCHEDULE = """
import json, sys
from pathlib import Path
from gpu_box import schedule
from gpu_box.results import Results

folder, scripts, limits = json.loads(sys.argv[1])
schedule._CLEAN_UP_S = 0.3
parts = [
    schedule.Part(name, "", ["sh", "-c", f"cd {folder}; {script}"], is_timed=name.startswith("timed"))
    for name, script in scripts.items()
]
schedule.Schedule(Results(Path(folder), False), **limits).run(parts)
"""
LEAVES_AN_ORPHAN = "setsid sleep 600 & echo $! > pid.new; mv pid.new pid"


def start(folder, scripts, jobs=2, seconds=120, part_seconds=120):
    plan = json.dumps([str(folder), scripts, dict(jobs=jobs, seconds=seconds, part_seconds=part_seconds)])
    return subprocess.Popen([sys.executable, "-c", SCHEDULE, plan], cwd=ROOT)


def run(folder, scripts, **limits):
    assert start(folder, scripts, **limits).wait() == 0
    return Results(folder, False)


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_untimed_parts_share_the_card_and_a_timed_one_has_it_alone(tmp_path):
    scripts = {
        "first": f"{LEAVES_AN_ORPHAN}; touch a; until [ -e b ]; do sleep 0.02; done; echo shared >> order",
        "second": "touch b; until [ -e a ]; do sleep 0.02; done; echo shared >> order",
        "timed": "echo timed >> order; sleep 0.2; echo timed >> order; ! kill -0 $(cat pid)",
        "last": "echo last >> order",
    }
    results = run(tmp_path, scripts, jobs=3)
    assert [results.state(name) for name in scripts] == ["passed"] * 4
    assert (tmp_path / "order").read_text().split() == ["shared", "shared", "timed", "timed", "last"]


def test_each_result_is_written_as_it_comes_with_its_logs_and_without_its_weights(tmp_path):
    scripts = {
        "good": "echo noise; echo 'result: 3 s'; echo $TMPDIR > scratch; cd $TMPDIR; touch actor.log model.safetensors",
        "bad": "echo why >&2; exit 7",
        "reader": "grep -q '3 s' results.json && grep -q failed results.json",
    }
    results = run(tmp_path, scripts, jobs=1)
    assert [(result.state, result.findings) for result in results.of_part.values()] == [
        ("passed", ["3 s"]),
        ("failed", ["it ended with status 7", "why"]),
        ("passed", []),
    ]
    assert sorted(path.name for path in (tmp_path / "good").iterdir()) == ["actor.log", "output.log"]
    assert not (tmp_path / (tmp_path / "scratch").read_text().strip()).exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_all_that_was_started_and_nothing_else(tmp_path, number):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        schedule = start(tmp_path, {"deaf": f"trap '' INT TERM; {LEAVES_AN_ORPHAN}; sleep 600", "next": "true"}, jobs=1)
        wait_for(tmp_path / "pid")
        started = psutil.Process(schedule.pid).children(recursive=True)
        schedule.send_signal(number)
        schedule.wait(60)
        assert bystander.poll() is None
    assert len(started) >= 2 and not [process for process in started if process.is_running()]
    results = Results(tmp_path, False)
    assert (results.state("deaf"), results.state("next")) == ("unfinished", "not run")


def test_the_limit_leaves_a_part_unfinished_and_a_parts_own_limit_fails_it(tmp_path):
    scripts = {"hangs": "sleep 600", "next": "true"}
    results = run(tmp_path, scripts, jobs=1, seconds=0.5)
    assert (results.state("hangs"), results.state("next")) == ("unfinished", "not run")
    results = run(tmp_path, scripts, jobs=1, part_seconds=0.5)
    assert (results.state("hangs"), results.state("next")) == ("failed", "passed")
    assert results.tries("hangs") == 2 and (tmp_path / "hangs/output-1.log").exists()


def test_a_later_command_goes_on_with_what_has_no_verdict(tmp_path):
    earlier = Results(tmp_path, False)
    earlier.record("stuck", Result("unfinished", tries=2))
    for state in "passed", "failed", "unfinished":
        earlier.record(state, Result(state, tries=1))
    parts = [Part(name, "", []) for name in ("stuck", "passed", "failed", "unfinished", "new")]
    results = Results(tmp_path, False)
    assert [part.name for part in parts_to_run(parts, results, False)] == ["unfinished", "new", "stuck"]
    assert [part.name for part in parts_to_run(parts, results, True)] == ["failed", "unfinished", "new", "stuck"]
    with pytest.raises(ValueError, match="another size"):
        Results(tmp_path, True)
    (tmp_path / "results.json").write_text("[]")
    with pytest.raises(ValueError, match="not written by this command"):
        Results(tmp_path, False)


def test_parts_are_chosen_by_pattern_and_keep_their_priority():
    parts = [Part(name, "", []) for name in ("family-a", "family-b", "soak")]
    assert [part.name for part in chosen_parts(parts, ["soak", "*-b"])] == ["family-b", "soak"]
    with pytest.raises(ValueError, match="no part is called sock"):
        chosen_parts(parts, ["soak", "sock"])


@pytest.mark.parametrize(("other", "status"), [("passed", 0), ("failed", 1), ("unfinished", 3), ("not run", 3)])
def test_the_status_is_0_only_if_all_has_passed(other, status):
    assert exit_status(Counter(["passed", other])) == status


def test_a_file_of_tests_goes_on_after_those_that_passed_and_never_passes_by_skipping(tmp_path):
    tests = "import os, pytest\ndef test_a(): os.mkdir('once')\ndef test_a_too(): assert os.path.exists('mended')\n"
    (tmp_path / "test_two.py").write_text(tests)
    (tmp_path / "test_skips.py").write_text("import pytest\ndef test_b(): pytest.skip()\n")

    def status_of(file):
        variables = {PART_FOLDER: str(tmp_path), "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-p", "gpu_box.pytest_plugin", file]
        return subprocess.run(command, cwd=tmp_path, env=variables).returncode

    assert status_of("test_skips.py") != 0
    assert status_of("test_two.py") == 1
    (tmp_path / "mended").touch()
    assert [status_of("test_two.py") for _ in range(2)] == [0, 0]
