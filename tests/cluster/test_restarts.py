"""Signals and restarts in the driver, on warm workers."""

import signal
import time
from unittest.mock import patch

import pytest

from megaflow.cluster.group import WorkerGroup
from megaflow.cluster.pools import Pools, reserve
from megaflow.errors import RunError, UserError
from megaflow.run.launch import train
from megaflow.run.loop import Run
from megaflow.run.signals import StopRequest, stop_requests, warn_before_time_runs_out
from megaflow.tracking.compiling import CompileReporter
from megaflow.tracking.tracker import Tracker
from tests.support.runs import read_metrics, tiny_setup


def test_only_a_second_ctrl_c_or_one_during_set_up_stops_at_once(capfd):
    before = signal.getsignal(signal.SIGINT)
    with stop_requests() as stop:
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert not stop()
        signal.raise_signal(signal.SIGUSR1)
        stop.can_wait_for_step = lambda: True
        signal.raise_signal(signal.SIGTERM)  # the time limit, after the warning
        assert stop() and stop.signal == signal.SIGUSR1
        signal.raise_signal(signal.SIGINT)
        assert stop.signal == signal.SIGINT, "so the job is not requeued"
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) == before and "Ctrl-C again stops at once" in capfd.readouterr().err


def test_one_scancel_that_arrives_by_several_ways_is_one_ctrl_c(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("os.isatty", lambda descriptor: False)
    stop = StopRequest()
    stop.can_wait_for_step = lambda: True
    with patch("megaflow.run.signals.time") as clock:
        for clock.monotonic.return_value in 100, 100.5:
            try:
                stop.receive(signal.SIGINT, None)
            except KeyboardInterrupt:
                pytest.fail("it stopped without saving")
        assert stop.signal == signal.SIGINT
        clock.monotonic.return_value = 105
        with pytest.raises(KeyboardInterrupt):
            stop.receive(signal.SIGINT, None)


@pytest.mark.slow
def test_a_run_restarts_from_its_own_last_checkpoint_until_the_restarts_are_spent(shells, tiny, tmp_path, capsys):
    call, close, outcomes = WorkerGroup.call, Pools.close, iter([False, True, False, True, False])

    def call_or_fail(group, method, *arguments, **options):
        if method.__name__ == "train" and not next(outcomes):
            raise RunError("a fault with the key sk-not-for-logs")
        return call(group, method, *arguments, **options)

    keys = ["trainer={save_freq:2,max_restarts:2,resume_mode:disable}"]
    keys += ["reward.custom_reward_function.reward_kwargs.api_key=sk-not-for-logs"]
    with patch("tests.support.runs.REWARD", "def compute_score(**row): return len(row['solution_str']) % 2"):
        setup = tiny_setup(tiny(), tmp_path, *keys)
    with (
        patch.object(WorkerGroup, "call", call_or_fail),
        patch.object(Pools, "close", lambda pools: (shells.take_back(), close(pools))),
        pytest.raises(RunError, match=r"the key \*\*\*\nThe last complete checkpoint is .*/run/global_step_2$"),
    ):
        train(setup)
    output = capsys.readouterr()
    assert "There is no checkpoint yet\n  restart 1 of 2" in output.err and "restart 2 of 2" in output.err
    assert output.out.count("step 1/3") == 1 and output.out.count("resuming after step 1") == 1
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == [1, 2]


def test_a_request_during_validation_is_saved_and_a_finished_model_is_not_trained_again(shells, tiny, tmp_path):
    stop, close = StopRequest(), Pools.close
    keys = ["flow=sft", "data={text_as_chat:false,response_key:data_source}", "trainer={test_freq:1,max_restarts:1}"]
    setup = tiny_setup(tiny(), tmp_path, *keys, f"data.val_files={tmp_path / 'train.jsonl'}")

    def validate(run):
        stop.signal = signal.SIGUSR1 if run.step == 1 else None
        if run.step == 3:
            raise RunError("a late fault")
        return {}

    with (
        patch.object(Run, "_validate", validate),
        patch.object(Pools, "close", lambda pools: (shells.take_back(), close(pools))),
    ):
        assert train(setup, stop).is_cut_short and (tmp_path / "run/global_step_1").is_dir()
        stop.signal = None
        with pytest.raises(RunError, match="a late fault"):
            train(setup, stop)
    assert (tmp_path / "run/final").is_dir() and not (tmp_path / "run/replaced_1").exists()


@pytest.fixture
def job(shells, tiny, tmp_path, monkeypatch):
    """A run with one restart, in the environment of a Slurm job."""
    monkeypatch.setenv("MEGAFLOW_JOB_RECORD", str(tmp_path / "record"))
    close = Pools.close
    monkeypatch.setattr(Pools, "close", lambda pools: (shells.take_back(), close(pools)))
    keys = ["flow=sft", "data={text_as_chat:false,response_key:data_source}", "trainer={save_freq:1,max_restarts:1}"]
    return tiny_setup(tiny(), tmp_path, *keys)


def test_ctrl_c_waits_for_the_step_unless_that_is_the_first_and_is_compiling(job, tmp_path, monkeypatch):
    def interrupt_and_draw(run, draw=Run.draw):
        signal.raise_signal(signal.SIGINT)
        return draw(run)

    with stop_requests() as stop, patch.object(Run, "draw", interrupt_and_draw):
        assert train(job, stop)
    assert (tmp_path / "run/global_step_1").is_dir()

    monkeypatch.setattr(CompileReporter, "is_compiling", True)
    with (
        stop_requests() as stop,
        patch.object(Run, "draw", lambda run: signal.raise_signal(signal.SIGINT) or pytest.fail("the step went on")),
        pytest.raises(KeyboardInterrupt),
    ):
        train(job, stop)
    with (
        stop_requests() as stop,
        patch.object(Tracker, "show_step", lambda *arguments: signal.raise_signal(signal.SIGINT)),
    ):
        assert train(job, stop)
    assert (tmp_path / "run/global_step_2").is_dir()


def test_a_fault_after_a_warning_spends_a_restart_on_the_next_allocation(job, capsys):
    stop, draw = StopRequest(), Run.draw

    def draw_or_fail(run):
        if run.step == 2:
            stop.signal = signal.SIGUSR1
            raise RunError("a worker was ended with the job")
        return draw(run)

    with patch.object(Run, "draw", draw_or_fail):
        assert train(job, stop)
        report = capsys.readouterr().err
        assert "ended with the job" in report and "global_step_1" in report and "restart 1" not in report
        with pytest.raises(RunError, match="ended with the job"):  # or it would requeue for ever
            train(job, stop)


def test_a_restart_that_finds_a_node_gone_asks_for_another_allocation(job):
    stop, placed = StopRequest(), []

    def reserve_once(bundles, timeout_s):
        placed.append(bundles)
        return reserve(bundles if len(placed) == 1 else [{"CPU": 1000}], 1)

    with patch("megaflow.cluster.pools.reserve", reserve_once), patch.object(Run, "draw", side_effect=RunError("lost")):
        assert train(job, stop) and stop.signal == signal.SIGUSR1
        with pytest.raises(RunError, match="could not place"):  # one that never fitted is not tried again
            train(job)


def test_a_job_stops_when_another_step_would_not_fit(job, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAFLOW_JOB_END", str(time.time() + 1500))
    with stop_requests() as stop:
        warn_before_time_runs_out(900)
        assert not stop()
        warn_before_time_runs_out(1000)
        assert stop.signal == signal.SIGUSR1
    with stop_requests() as stop:
        warn_before_time_runs_out(100, longest_save_s=600)
        assert not stop()
        warn_before_time_runs_out(100, longest_save_s=700)
        assert stop()
    monkeypatch.setenv("MEGAFLOW_JOB_END", str(time.time()))
    with stop_requests() as stop:
        assert train(job, stop)
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == [1]


def test_a_job_that_could_not_find_its_run_again_is_refused(job, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAFLOW_JOB_RECORD", str(tmp_path / "train.jsonl/record"))
    with pytest.raises(UserError, match=r"cannot write .*record .* sbatch --chdir"):
        train(job)
