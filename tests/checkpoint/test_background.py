"""Checkpoints are written while the run goes on, and count only once they are whole."""

import errno
import time
from functools import partial

import pytest

from megaflow.checkpoint.store import LATEST, Store
from megaflow.errors import RunError
from megaflow.run import saving
from tests.cluster.processes import wait_for
from tests.support.runs import on_workers, tiny_run

SFT = ["flow=sft", "data={text_as_chat:false,response_key:data_source}", "trainer.max_actor_ckpt_to_keep=1"]


def hold_writes(worker, gate):
    """The next write waits until the file `gate` exists, and then fails if that says so."""
    writer = worker.engine.writer
    write = writer._write

    def held(*arguments):
        del writer._write
        wait_for(gate.exists, 60)
        if gate.read_text():
            raise OSError(errno.ENOSPC, gate.read_text())
        write(*arguments)

    writer._write = held


@pytest.fixture
def held_run(shells, tiny, tmp_path):
    """Opens a run of five steps that saves at every second one, and keeps only its last checkpoint."""
    return partial(tiny_run, shells, tiny(), tmp_path, *SFT, "trainer={total_training_steps:5,save_freq:2}")


def steps_with_the_second_save_held(run, gate):
    for _ in run.steps():
        if run.step == 4:
            on_workers(run.actor, partial(hold_writes, gate=gate))
        yield run.step


def latest(tmp_path):
    return Store(tmp_path / "run").latest()[0].step


def test_a_step_runs_during_the_write_and_the_old_checkpoint_stays_until_it_ends(held_run, tmp_path):
    folder = tmp_path / "run"
    with held_run() as run:
        for step in steps_with_the_second_save_held(run, tmp_path / "gate"):
            if step == 5:
                time.sleep(0.5)
                assert list(Store(folder).folders()) == [2, 4] and latest(tmp_path) == 2
                (tmp_path / "gate").touch()
                wait_for(lambda: not (folder / "global_step_2").exists(), 30)  # within the step, not at its end
                assert latest(tmp_path) == 4 and (folder / LATEST).read_text() == "4"
        assert list(Store(folder).folders()) == [5] and latest(tmp_path) == 5, "the last save is waited for"


def test_a_write_that_fails_stops_the_run_and_spares_the_old_checkpoint(held_run, tmp_path):
    (tmp_path / "gate").write_text("No space left on device")
    with pytest.raises(RunError, match=r"(?s)saving step 4 failed; earlier checkpoints are as they were.*No space"):
        with held_run() as run:
            list(steps_with_the_second_save_held(run, tmp_path / "gate"))
    assert latest(tmp_path) == 2


@pytest.mark.parametrize("failure", [RunError, None], ids=["a fault", "a flow that returns early"])
def test_a_run_that_ends_during_a_write_still_gets_that_checkpoint(held_run, tmp_path, failure):
    try:
        with held_run() as run:
            next(step for step in steps_with_the_second_save_held(run, tmp_path / "gate") if step == 5)
            (tmp_path / "gate").touch()
            if failure:
                raise failure("a worker of another role died")
    except RunError as error:
        assert "another role" in str(error)
    last = 4 if failure else 5  # the step in which a flow returns is its last, and is saved too
    assert list(Store(tmp_path / "run").folders()) == [last] and latest(tmp_path) == last


def hang_while_the_disk_is_slow(worker, gate):
    """The files do not grow for longer than a run takes to end, as while a large one is flushed."""
    time.sleep(12)
    gate.touch()
    time.sleep(600)


@pytest.mark.slow
def test_a_failed_run_waits_for_a_silent_write_and_not_for_its_hung_worker(held_run, tmp_path):
    with pytest.raises(RunError, match="a peer failed"), held_run() as run:
        next(step for step in steps_with_the_second_save_held(run, tmp_path / "gate") if step == 5)
        run.actor.pool.queue.submit(on_workers, run.actor, partial(hang_while_the_disk_is_slow, gate=tmp_path / "gate"))
        time.sleep(1)
        raise RunError("a peer failed")
    assert latest(tmp_path) == 4


def test_a_second_ctrl_c_does_not_wait_for_the_write(held_run, tmp_path, monkeypatch, capsys):
    with pytest.raises(KeyboardInterrupt), held_run() as run:
        next(step for step in steps_with_the_second_save_held(run, tmp_path / "gate") if step == 5)
        monkeypatch.setattr(saving.Save, "_wait_for_writers", lambda save: pytest.fail("it waited"))
        raise KeyboardInterrupt
    (tmp_path / "gate").write_text("the worker has ended")
    assert latest(tmp_path) == 2 and "the save of step 4 was cut short" in capsys.readouterr().err
