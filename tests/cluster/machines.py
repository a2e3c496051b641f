"""Two machines on this host, as network namespaces wired only to each other, with real Slurm or Ray on them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.cluster.processes import wait_for

ROOT = Path(__file__).parents[2]
NAMES = "n1", "n2"
ETHERNET = {"n1": "10.77.0.1", "n2": "10.77.0.2"}
INFINIBAND = {"n1": "fd77::1", "n2": "fd77::2"}


class Machines:
    """Each has docker0, which leads nowhere, eth0 with IPv4, ib0 with IPv6, and a `local` folder of its own."""

    def __init__(self, folder, environment):
        self.folder, self.environment, self.local = folder, environment, folder / "local"
        self.local.mkdir()
        self._holders = {}
        for name in NAMES:
            command = ["unshare", "--net", "--mount", "sh", "-c", "echo && exec sleep infinity"]
            self._holders[name] = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            with self._holders[name].stdout as started:
                assert started.readline()
        for interface in "eth0", "ib0":
            link = f"ip link add {interface} type veth peer name {interface} netns {self._holders['n2'].pid}"
            self.run("n1", *link.split())
        for name in NAMES:
            script = f"""
                ip link add docker0 type veth peer name container && ip address add 172.17.0.1/16 dev docker0
                ip address add {ETHERNET[name]}/24 dev eth0 && ip address add {INFINIBAND[name]}/64 dev ib0 nodad
                for interface in lo docker0 eth0 ib0; do ip link set $interface up; done
                mount -t tmpfs local "$0" && mount -t tmpfs shm /dev/shm
            """
            self.run(name, "sh", "-ec", script, self.local)

    def command(self, name, *words, cwd=ROOT):
        enter = ["nsenter", f"--target={self._holders[name].pid}", "--net", "--mount", "env", f"--chdir={cwd}"]
        return [*enter, "--default-signal=INT", *map(str, words)]

    def run(self, name, *words):
        return subprocess.check_output(self.command(name, *words), env=self.environment, text=True, timeout=60)

    def start(self, name, log, *words, **environment):
        with (self.folder / log).open("a") as file:
            command = self.command(name, *words)
            return subprocess.Popen(command, env=self.environment | environment, stdout=file, stderr=file)

    def shared_memory(self):
        return [file for name in NAMES for file in self.run(name, "ls", "/dev/shm").split()]


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}({n1})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/linear
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=n1 NodeAddr={n1} CPUs=1 Port=17001
NodeName=n2 NodeAddr={n2} CPUs=1 Port=17002
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE:2 State=UP
"""


class Slurm:
    def __init__(self, machines):
        self._machines, folder = machines, machines.folder
        conf, key = folder / "slurm.conf", folder / "munge.key"
        conf.write_text(SLURM_CONF.format(host=socket.gethostname().partition(".")[0], folder=folder, **ETHERNET))
        machines.environment["SLURM_CONF"] = str(conf)
        key.write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        machines.start(
            "n1", "slurm.log", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files
        )
        wait_for((folder / "munge.socket").exists, 30)
        machines.start("n1", "slurm.log", "slurmctld", "-D")
        for name in NAMES:
            machines.start(name, "slurm.log", "slurmd", "-D", "-N", name)
        wait_for(lambda: self("sinfo", "-ho", "%t %D") == "idle 2", 60, (folder / "slurm.log").read_text)

    def __call__(self, *words):
        return self._machines.run("n1", *words).strip()

    def sbatch(self, *words, environment):
        """From the checkout, as the docs say."""
        options = "--parsable", f"--chdir={self._machines.folder}", "--output=job-%j.log"
        command = self._machines.command("n1", "sbatch", *options, *words)
        environment = environment | {"SLURM_CONF": self._machines.environment["SLURM_CONF"]}
        return Job(self, subprocess.check_output(command, env=environment, text=True).strip(), self._machines.folder)


class Job:
    def __init__(self, slurm, number, folder):
        self._slurm, self.number, self._log = slurm, number, folder / f"job-{number}.log"

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def facts(self):
        description = self._slurm("scontrol", "show", "job", self.number)
        return dict(word.split("=", 1) for word in description.split() if "=" in word)

    def wait_to_say(self, text, times=1, seconds=400):
        wait_for(lambda: self.log().count(text) >= times or self._has_ended(), seconds, self.log)
        assert self.log().count(text) >= times, self.log()

    def outcome(self, seconds=600):
        """Its state, exit status and number of requeues."""
        wait_for(self._has_ended, seconds, self.log)
        facts = self.facts()
        return facts["JobState"], int(facts["ExitCode"].partition(":")[0]), int(facts["Restarts"])

    def _has_ended(self):
        with_pause = ["sh", "-c", f"sleep 0.5; squeue -ho %T -j {self.number}"]
        return not self._slurm(*with_pause)


def start_ray(machines, token):
    """A cluster as a site would start it, of two nodes with two pretended GPUs each. Returns the dashboard's URL."""
    home = machines.folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # or the head looks for clouds' metadata services
    environment = {
        "HOME": str(home),
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_worker_niceness": "0",
    }
    start = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1", "--num-gpus=2"]
    head = ["--head", "--dashboard-host=0.0.0.0", f"--temp-dir={machines.local}/r"]
    log = machines.folder / "ray.log"
    for name, role, gpus in ("n1", head, "4,5"), ("n2", [f"--address={ETHERNET['n1']}:6379"], "GPU-aa,GPU-bb"):
        address = f"--node-ip-address={ETHERNET[name]}"
        machines.start(name, log.name, *start, *role, address, CUDA_VISIBLE_DEVICES=gpus, **environment)
    wait_for(lambda: log.read_text().count("Ray runtime started") == 2, 180, log.read_text)
    return f"http://{ETHERNET['n1']}:8265"
