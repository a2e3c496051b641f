"""slurm/*.sbatch on a real Slurm, and launch/submit.sh on Ray's real jobs API, each over two machines."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests.cluster.machines import ETHERNET, INFINIBAND, NAMES, ROOT, start_ray
from tests.cluster.processes import wait_for
from tests.cluster.support import ENDLESS, course
from tests.support.runs import megatron, read_metrics, tiny_overrides, write_rows

pytestmark = pytest.mark.timeout(1200)

TOKEN = "token-of-the-test-cluster"
AWKWARD = """a "b" [c] $(d) `e`; é"""
ACROSS_NODES = [megatron("actor", pp=2), "rollout.tensor_model_parallel_size=2", "trainer.device=cpu"]
CONTAINER = f"env PATH={Path(sys.executable).parent}:/usr/bin:/bin"
# Nothing listens there.
PROXY = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], "http://127.0.0.1:9")
REWARD = f"""
from beside import count_capitals

def compute_score(data_source, solution_str, ground_truth, note, api_key):
    assert (note, api_key) == ({AWKWARD!r}, "sk-not-for-logs")
    return count_capitals(solution_str) / 4
"""
WRITE_REWARD = f"""
from pathlib import Path
Path("my reward.py").write_text({REWARD!r})
Path("beside.py").write_text("def count_capitals(text): return sum(map(str.isupper, text))")
"""
REWARD_KEYS = [
    f"reward.custom_reward_function.reward_kwargs.note='{AWKWARD}'",
    "reward.custom_reward_function.reward_kwargs.api_key=sk-not-for-logs",
]


def places(run_folder, role):
    return {log.read_text().splitlines()[0].partition(" on ")[2] for log in run_folder.glob(f"logs/{role}-*")}


def leftovers(machines, marked):
    records = machines.folder.glob(".megaflow-job-*")
    return [*marked.survivors_after(30), *marked.ray_folders(), *machines.shared_memory(), *records]


def submit(machines, environment, *words, **options):
    """From n2's own folder, which the head cannot see."""
    command = machines.command("n2", ROOT / "launch/submit.sh", *words, cwd=machines.local)
    environment = environment | PROXY | {"RAY_AUTH_TOKEN": TOKEN, "no_proxy": ""}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    output = process.communicate(timeout=600)[0]
    return process.returncode, output


@pytest.mark.slow
def test_a_requeued_slurm_job_ends_as_an_unbroken_ray_job_does(tiny, tmp_path, machines, slurm, marked):
    layout = [megatron("actor", pp=2), "placement.pools={actor:[1,1],rollout:1}", "trainer.device=cpu"]
    recipe = [*tiny_overrides(tiny(), tmp_path), *layout, *REWARD_KEYS]
    subprocess.run([sys.executable, "-c", WRITE_REWARD], cwd=tmp_path, check=True)
    own = [
        f"reward.custom_reward_function.path={tmp_path}/my reward.py",
        f"trainer.default_local_dir={tmp_path}/slurm/${{now:%H-%M-%S}}",  # another in each allocation
        "trainer.resume_mode=disable",
    ]
    site = PROXY | {"ROCR_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "4,5", "RAY_AUTH_MODE": "disabled"}
    script = "--nodes=2", "--time=60", "slurm/train.sbatch"
    job = slurm.sbatch(*script, *recipe, *own, environment=marked.environment | site)
    job.wait_to_say("n2 is in the Ray cluster")
    slurm("scancel", "--batch", "--signal=USR1", job.number)
    job.wait_to_say("starting actor")
    (driver,) = marked.named("-m megaflow train")
    assert 0 < int(driver.environ()["MEGAFLOW_JOB_END"]) - time.time() <= 3600
    stranger = machines.command("n2", sys.executable, "-c", "import ray; ray.init()")
    guess = {"RAY_ADDRESS": driver.environ()["RAY_ADDRESS"], "RAY_AUTH_TOKEN": "a wrong one"}
    refusal = subprocess.run(stranger, env=marked.environment | guess, capture_output=True, text=True, timeout=120)
    assert "AuthenticationError" in refusal.stderr, refusal.stderr
    assert not marked.named("dashboard/dashboard.py")
    token = driver.environ()["RAY_AUTH_TOKEN"]
    assert not [process for process in marked.alive() if token in " ".join(process.info["cmdline"])]
    raylets = [" ".join(process.info["cmdline"]) for process in marked.named("raylet/raylet")]
    assert [bool(re.search(r"[=,]CPU,1\b.*GPU,2\b", raylet)) for raylet in raylets] == [True, True], raylets

    assert job.outcome() == ("COMPLETED", 0, 1), job.log()
    assert re.search(r"step 1/3(.|\n)*saved(.|\n)*requeueing(.|\n)*resuming after step 1(.|\n)*step 3/3", job.log())
    (requeued,) = (tmp_path / "slurm").iterdir()
    assert places(requeued, "actor") == {f"{name} ({ETHERNET[name]})" for name in NAMES}
    written = [job.log(), *(path.read_text() for path in (requeued / "config.yaml", *requeued.glob("logs/*.log")))]
    assert not any(secret in text for text in written for secret in (token, "sk-not-for-logs"))
    assert not leftovers(machines, marked)

    address = start_ray(machines, TOKEN)
    subprocess.run(machines.command("n2", sys.executable, "-c", WRITE_REWARD, cwd=machines.local), check=True)
    own = ["reward.custom_reward_function.path=my reward.py", "trainer.nnodes=2"]
    status, output = finish(submit(machines, marked.environment, f"--address={address}", *recipe, *own))
    assert status == 0 and "step 3/3" in output and "sk-not-for-logs" not in output, output
    assert places(tmp_path / "run", "actor") == set(ETHERNET.values())
    assert len(course(requeued)) == 3 and course(requeued) == course(tmp_path / "run")
    assert all(row["training/rollout_logprob_gap"] < 1e-4 for row in course(requeued))


@pytest.mark.slow
def test_two_jobs_at_once_one_preempted_over_ipv6_and_one_cancelled(tiny, tmp_path, slurm, machines, marked):
    def start(name, **site):
        recipe = [*tiny_overrides(tiny(), tmp_path / name), *ACROSS_NODES, ENDLESS]
        return slurm.sbatch("--nodes=2", "slurm/train.sbatch", *recipe, environment=marked.environment | site)

    preempted, cancelled = start("a", MEGAFLOW_INTERFACE="ib0"), start("b", MEGAFLOW_CONTAINER=CONTAINER)
    for job in preempted, cancelled:
        job.wait_to_say("step     2/", seconds=600)
    assert places(tmp_path / "a/run", "rollout") == {f"{name} ({INFINIBAND[name]})" for name in NAMES}
    assert all(row["training/rollout_logprob_gap"] < 1e-4 for row in read_metrics(tmp_path / "a/run"))
    assert INFINIBAND["n2"] in machines.run("n1", "ss", "-Htnp", "state", "established")
    slurm("scancel", cancelled.number)
    assert cancelled.outcome(90)[::2] == ("CANCELLED", 0), cancelled.log()
    slurm("scancel", "--signal=TERM", preempted.number)  # to every process of the step, as at a preemption
    preempted.wait_to_say("requeueing", seconds=120)
    saved = int((tmp_path / "a/run/latest_checkpointed_iteration.txt").read_text())
    assert saved == read_metrics(tmp_path / "a/run")[-1]["step"]
    preempted.wait_to_say(f"resuming after step {saved}")
    slurm("scancel", "--batch", "--signal=INT", preempted.number)
    assert preempted.outcome(90) == ("FAILED", 130, 1), preempted.log()
    assert not leftovers(machines, marked)


@pytest.mark.slow
def test_failing_jobs_give_their_status_and_cause(tiny, tmp_path, slurm, machines, marked):
    recipe = [*tiny_overrides(tiny(), tmp_path), *ACROSS_NODES]
    for words, site, cause in [
        (["rollout.nn=2"], {}, "did you mean rollout.n?"),
        ([], {"MEGAFLOW_INTERFACE": "ib7"}, "no interface ib7 has an address here; these have: lo"),
        ([f"trainer.default_local_dir={machines.local}/run"], {}, "cannot be seen from n2 (10.77.0.2)"),
    ]:
        job = slurm.sbatch("--nodes=2", "slurm/train.sbatch", *recipe, *words, environment=marked.environment | site)
        assert job.outcome() == ("FAILED", 2, 0) and cause in job.log() and "Traceback" not in job.log(), job.log()
    job = slurm.sbatch("--nodes=2", "slurm/train.sbatch", *recipe, ENDLESS, environment=marked.environment)
    job.wait_to_say("step     2/")
    next(raylet for raylet in marked.named("raylet/raylet") if "--node-name=n2" in raylet.info["cmdline"]).kill()
    assert job.outcome(120) == ("FAILED", 1, 0), job.log()
    named = re.search(r"(\w+) worker (\d) on n2 \(10.77.0.2\) died", job.log())  # Ray chooses which rank a node gets
    assert named, job.log()
    assert " on n2 " in (tmp_path / f"run/logs/{named[1]}-{named[2]}.log").read_text().splitlines()[0]
    assert not leftovers(machines, marked)
    kept = {path.parent.name for path in tmp_path.glob("run/logs/ray/*/*/raylet.out")}
    assert kept == {f"{name}_{ETHERNET[name]}" for name in NAMES}  # also of the node whose Ray has died


@pytest.mark.slow
def test_every_command_has_a_script_and_the_time_limit_warns_in_time(tiny, tmp_path, slurm, marked):
    def succeeds(*words):
        job = slurm.sbatch(*words, environment=marked.environment)
        assert job.outcome() == ("COMPLETED", 0, 0), job.log()
        return job.log()

    # The limit is nearer than the warning's lead from the start, so Slurm warns during set-up.
    recipe = tiny_overrides(tiny(), tmp_path)
    job = slurm.sbatch("--time=5", "slurm/train.sbatch", *recipe, ENDLESS, environment=marked.environment)
    job.wait_to_say("requeueing")
    slurm("scancel", job.number)
    assert job.outcome()[::2] == ("CANCELLED", 1)
    model, answers = tmp_path / "as hf", tmp_path / "answers.jsonl"
    succeeds("slurm/convert.sbatch", next((tmp_path / "run").glob("global_step_*")), model)
    prompts = write_rows(tmp_path / "prompts.jsonl", ["1+1=", "2+2="])
    data = [f"data.path={prompts}", f"data.output_path={answers}", "data.max_response_length=4"]
    succeeds("--nodes=2", "slurm/generate.sbatch", f"model.path={model}", *data, "rollout.n=2", "trainer.device=cpu")
    scores = succeeds("slurm/eval.sbatch", f"data.path={answers}", "reward.scorer=last_number", "--json")
    assert any("acc" in name for name in json.loads(scores.splitlines()[-1]))


@pytest.mark.slow
def test_a_task_of_an_array_requeues_itself_alone(tiny, tmp_path, slurm, marked):
    keys = ["flow=sft", "data={text_as_chat:false,response_key:data_source}", ENDLESS]
    folder = f"trainer.default_local_dir={tmp_path}/${{oc.env:SLURM_ARRAY_TASK_ID}}"
    recipe = [*tiny_overrides(tiny(), tmp_path), *keys, folder]
    last = slurm.sbatch("--array=0-1", "slurm/train.sbatch", *recipe, environment=marked.environment)
    last.wait_to_say("step     2/")  # it has the array's own number
    slurm("scancel", "--batch", "--signal=USR1", f"{last.number}_1")
    last.wait_to_say("resuming after")
    assert slurm("squeue", "--noheader", "--Format=ArrayTaskID,RestartCnt", "--sort=i").split() == ["0", "0", "1", "1"]
    slurm("scancel", last.number)
    last.outcome(90)


PLACE_ON_GPUS = """
import json, os, sys
from contextlib import closing
from pathlib import Path
from megaflow.cluster.group import Worker, WorkerGroup, WorkerSettings, remote
from megaflow.cluster.pools import Pools
from megaflow.cluster.session import ray_session

class Probe(Worker):
    @remote()
    def device(self):
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[self.place.first_local], os.environ["GLOO_SOCKET_IFNAME"]

with ray_session(), closing(Pools({"a": [2], "b": [1], "c": [1]}, "cuda")) as pools:
    groups = [WorkerGroup(name, Probe, pools[name], WorkerSettings("cuda", {}, Path(sys.argv[1]))) for name in "abc"]
    print(json.dumps(sorted(device for group in groups for device in group.call(Probe.device).result())))
"""


@pytest.mark.slow
def test_a_ray_job_is_refused_fails_and_stops_clearly(tiny, tmp_path, machines, marked):
    address = start_ray(machines, TOKEN)
    recipe = [f"--address={address}", *tiny_overrides(tiny(), tmp_path), *ACROSS_NODES, "trainer.nnodes=2"]
    for words, expected, cause in [
        (["--address=http://10.77.0.1:9"], 2, "cannot reach Ray's jobs API"),
        (["trainer.default_local_dir=run"], 2, f"{machines.local}/run cannot be seen from 10.77.0.2"),
        (
            ["trainer={device:cuda,nnodes:1,n_gpus_per_node:4}"],
            1,
            "in 10 s. They need, each on one node: 4 GPU.\n  10.77.0.",
        ),
    ]:
        status, output = finish(submit(machines, marked.environment, *recipe, *words))
        assert status == expected and cause in output and "Traceback" not in output, output
    assert output.count("has 2 GPU and 1 CPU, with 2 GPU") == 2

    stranger = machines.command("n2", ROOT / "launch/submit.sh", *recipe)
    refusal = subprocess.run(stranger, env=marked.environment, capture_output=True, text=True)
    assert refusal.returncode == 2 and "set RAY_AUTH_TOKEN" in refusal.stderr, refusal.stderr

    member = marked.environment | {"RAY_ADDRESS": f"{ETHERNET['n1']}:6379", "RAY_AUTH_TOKEN": TOKEN}
    command = machines.command("n1", sys.executable, "-c", PLACE_ON_GPUS, tmp_path)
    devices = json.loads(subprocess.check_output(command, env=member, timeout=300))
    assert devices == [[name, "eth0"] for name in ("4", "5", "GPU-aa", "GPU-bb")]

    job = submit(machines, marked.environment, *recipe, ENDLESS)
    assert any(line.startswith("step") for line in job.stdout)
    job.send_signal(signal.SIGINT)
    status, output = finish(job)
    saved = int((tmp_path / "run/latest_checkpointed_iteration.txt").read_text())
    assert status == 130 and saved == read_metrics(tmp_path / "run")[-1]["step"], output
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["trainer"]["nnodes"] == 2
    wait_for(lambda: not marked.alive(), 30)

    job = submit(machines, marked.environment, *recipe, ENDLESS)
    assert any(line.startswith("resuming") for line in job.stdout)
    machines.run("n1", "ip", "link", "set", "eth0", "down")  # no connection is told
    status, output = finish(job)
    assert status == 1 and "lost sight of the job" in output and "Traceback" not in output, output
