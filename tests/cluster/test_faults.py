"""Real faults in real runs, each start cold: `launch/test.sh -m slow tests/cluster`."""

import itertools
import os
import signal
import subprocess
import sys
import time
from statistics import median
from unittest.mock import patch

import psutil
import pytest
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from megaflow.cluster.group import WorkerGroup
from megaflow.run.launch import open_run, train
from megaflow.run.loop import Run
from tests.cluster.processes import wait_for
from tests.cluster.support import ENDLESS, course
from tests.support.runs import megatron, read_metrics, tiny_overrides, tiny_setup

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

TRAIN = ["env", "--default-signal=INT", sys.executable, "-m", "megaflow", "train"]
LAYOUT = [megatron("actor", pp=2), "rollout.tensor_model_parallel_size=2"]
CALL_OF_PHASE = {"generation": "begin", "training": "train", "sync": "exchange"}
VERDICTS = {signal.SIGKILL: "died", signal.SIGSTOP: "is frozen"}
FAULTS = list(itertools.product(CALL_OF_PHASE, VERDICTS))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def schedulers(worker):
    """SGLang starts them first, and its detokenizer last."""
    children = [child for child in worker.children() if "resource_tracker" not in " ".join(child.cmdline())]
    return sorted(children, key=lambda child: (child.create_time(), child.pid))[:-1]


def freeze_a_scheduler(marked):
    next(found for worker in marked.named("ray::Shell") if (found := schedulers(worker)))[0].suspend()


@pytest.mark.parametrize("role", ["actor", "rollout"])
def test_a_run_recovers_from_each_fault_and_ends_as_the_unbroken_one(ray_cluster, tiny, tmp_path, role):
    keys = [*LAYOUT, f"trainer={{total_training_steps:{len(FAULTS) + 3},save_freq:1,max_restarts:{len(FAULTS)}}}"]
    keys += ["reward={num_workers:1,timeout_s:10}"]
    runs, victims, struck, reports = [], [], [], []
    call, steps = WorkerGroup.call, Run.steps

    def strike_the_reward_worker(blow):
        (worker,) = (p for p in psutil.Process().children(True) if is_alive(p) and "RewardWorker" in p.cmdline()[0])
        worker.send_signal(blow)
        victims.append(worker)

    def strike_then_call(group, method, *arguments, **options):
        if method.__name__ == "begin" and runs[-1].step == len(FAULTS) + 2:
            strike_the_reward_worker(signal.SIGKILL)
        if method.__name__ == "begin" and runs[-1].step == len(FAULTS) + 3:
            strike_the_reward_worker(signal.SIGSTOP)
        run = runs[-1] if len(runs) > len(victims) else None
        if run and run.step == len(victims) + 2 and len(victims) < len(FAULTS):
            phase, blow = FAULTS[len(victims)]
            if method.__name__ == CALL_OF_PHASE[phase]:
                wait_for((run.folder.path / f"global_step_{run.step - 1}/megaflow.json").exists, 30)
                victim = psutil.Process(getattr(run, role).group.members[-1].pid)
                if role == "rollout":
                    victim = schedulers(victim)[1]
                victim.send_signal(blow)
                victims.append(victim), struck.append(time.monotonic())
        return call(group, method, *arguments, **options)

    def note(report):
        reports.append((report, time.monotonic() - struck[-1]))
        print(f"{FAULTS[len(victims) - 1]} after {reports[-1][1]:.0f} s: {report}", flush=True)

    with (
        patch.object(Run, "steps", lambda run: runs.append(run) or steps(run)),
        patch.object(WorkerGroup, "call", strike_then_call),
        patch("megaflow.run.launch.notice", note),
    ):
        train(tiny_setup(tiny(), tmp_path / "struck", *keys))
    for step, ((_, blow), (report, seconds)) in enumerate(zip(FAULTS, reports, strict=True), 1):
        assert report.startswith(f"{role} worker {int(role == 'actor')} on 127.0.0.1 {VERDICTS[blow]}")
        assert seconds < 60
        assert f"The last complete checkpoint is {tmp_path}/struck/run/global_step_{step}\n" in report
    assert len(victims) == len(FAULTS) + 2
    wait_for(lambda: not any(map(is_alive, victims)), 30)
    train(tiny_setup(tiny(), tmp_path / "unbroken", *keys))
    assert course(tmp_path / "struck/run") == course(tmp_path / "unbroken/run")


def start_training(tiny, folder, marked, *keys):
    command = [*TRAIN, *tiny_overrides(tiny(), folder), ENDLESS, *keys]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    driver = subprocess.Popen(command, env=marked.environment, start_new_session=True, **pipes)
    assert any(line.startswith("step") for line in driver.stdout), driver.stderr.read()
    return driver


def test_a_killed_driver_leaves_nothing_behind(tiny, tmp_path, marked):
    before = set(os.listdir("/dev/shm"))
    driver = start_training(tiny, tmp_path, marked, *LAYOUT)
    assert len(marked.alive()) > 8 and marked.ray_folders()
    freeze_a_scheduler(marked)  # so that it cannot go by itself
    driver.kill()
    assert not marked.survivors_after(30) and not marked.ray_folders() and set(os.listdir("/dev/shm")) <= before
    assert list(tmp_path.glob("run/logs/ray/*/127.0.0.1/raylet.out"))


def test_ctrl_c_saves_and_a_second_one_stops_at_once(tiny, tmp_path, marked):
    driver = start_training(tiny, tmp_path, marked)
    driver.send_signal(signal.SIGINT)
    assert driver.communicate(timeout=60)[1].endswith("megaflow: interrupted\n") and driver.returncode == 130
    saved = (tmp_path / "run/latest_checkpointed_iteration.txt").read_text()
    assert int(saved) == read_metrics(tmp_path / "run")[-1]["step"] and not marked.survivors_after(0)

    driver = start_training(tiny, tmp_path, marked)
    freeze_a_scheduler(marked)  # so that the step cannot end
    time.sleep(2)
    driver.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in driver.stderr)
    driver.send_signal(signal.SIGINT)
    assert driver.communicate(timeout=15)[1] == "megaflow: interrupted\n" and driver.returncode == 130
    assert (tmp_path / "run/latest_checkpointed_iteration.txt").read_text() == saved
    assert not marked.survivors_after(0)


@pytest.mark.parametrize("bound", [0, 2])
def test_memory_descriptors_and_the_object_store_stay_level(ray_cluster, tiny, tmp_path, bound):
    def measure():
        time.sleep(2.5)  # Ray deletes released objects in batches, so a count taken at once varies with the pace
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        store = get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats
        return {
            "MB": sum(process.memory_full_info().uss for process in processes if is_alive(process)) / 2**20,
            "descriptors": sum(process.num_fds() for process in processes if is_alive(process)),
            "objects": store.num_local_objects,
        }

    samples, steps = {}, Run.steps

    def measured_steps(run):
        for prompts in steps(run):
            if run.step % 10 == 0:
                samples[run.step] = measure()
            yield prompts

    keys = ["algorithm.adv_estimator=gae", "trainer={total_training_steps:200,save_freq:10,max_actor_ckpt_to_keep:1}"]
    keys += [f"algorithm.max_staleness={bound}", "rollout.max_num_seqs=6"] if bound else []
    with patch.object(Run, "steps", measured_steps), open_run(tiny_setup(tiny(), tmp_path, *keys)) as run:
        run.setup.flow(run)
    print(*samples.items(), sep="\n")
    early, late = (
        {name: median(samples[s][name] for s in at) for name in samples[10]} for at in ((40, 50, 60), (180, 190, 200))
    )
    assert late["MB"] < 1.02 * early["MB"] and late["descriptors"] <= early["descriptors"] + 4
    assert not any(sample["objects"] for sample in samples.values())
