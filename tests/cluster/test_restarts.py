"""Signals and restarts in the driver, on warm workers."""

import signal
from unittest.mock import patch

import pytest

from megaflow.cluster.group import WorkerGroup
from megaflow.cluster.pools import Pools
from megaflow.errors import RunError
from megaflow.flows.launch import train
from megaflow.flows.run import Run
from megaflow.flows.signals import StopRequest, stop_requests
from tests.support.runs import read_metrics, tiny_setup


def test_only_a_second_ctrl_c_or_one_during_set_up_stops_at_once(capfd):
    before = signal.getsignal(signal.SIGINT)
    with stop_requests() as stop:
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert not stop()
        signal.raise_signal(signal.SIGUSR1)
        stop.is_training = True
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
    stop.is_training = True
    with patch("megaflow.flows.signals.time") as clock:
        for clock.monotonic.return_value in 100, 100.5:
            try:
                stop.receive(signal.SIGINT, None)
            except KeyboardInterrupt:
                pytest.fail("it stopped without saving")
        assert stop.signal == signal.SIGINT
        clock.monotonic.return_value = 105
        with pytest.raises(KeyboardInterrupt):
            stop.receive(signal.SIGINT, None)


def test_a_run_restarts_from_its_own_last_checkpoint_until_the_restarts_are_spent(shells, tiny, tmp_path, capsys):
    call, close, outcomes = WorkerGroup.call, Pools.close, iter([True, False, True, True, False, False])

    def call_or_fail(group, method, *arguments):
        if method.__name__ == "train" and not next(outcomes):
            raise RunError("a fault with the key sk-not-for-logs")
        return call(group, method, *arguments)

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
    assert "There is no checkpoint yet\nrestart 1 of 2" in output.err and "restart 2 of 2" in output.err
    assert output.out.count("step 1/3") == 2 and output.out.count("resuming after step 2") == 1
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
        assert train(setup, stop) and (tmp_path / "run/global_step_1").is_dir()
        stop.signal = None
        with pytest.raises(RunError, match="a late fault"):
            train(setup, stop)
    assert (tmp_path / "run/final").is_dir() and not (tmp_path / "run/replaced_1").exists()


def test_a_fault_after_a_warning_leaves_the_restart_to_the_next_allocation(shells, tiny, tmp_path, capsys):
    stop, close = StopRequest(), Pools.close
    keys = ["flow=sft", "data={text_as_chat:false,response_key:data_source}", "trainer.save_freq=1"]
    draw = Run.draw

    def draw_or_fail(run):
        if run.step == 2:
            stop.signal = signal.SIGUSR1
            raise RunError("a worker was ended with the job")
        return draw(run)

    with (
        patch.object(Run, "draw", draw_or_fail),
        patch.object(Pools, "close", lambda pools: (shells.take_back(), close(pools))),
    ):
        assert train(tiny_setup(tiny(), tmp_path, *keys, "trainer.max_restarts=1"), stop)
        report = capsys.readouterr().err
        assert "ended with the job" in report and "global_step_1" in report and "restart 1" not in report
        with pytest.raises(RunError, match="ended with the job"):  # without restarts, it must not requeue for ever
            train(tiny_setup(tiny(), tmp_path, *keys), stop)
