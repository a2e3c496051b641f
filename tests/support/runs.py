"""Whole runs of tiny models through Ray, in this process."""

import gc
import json
import os
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import ray

from megaflow.cluster.pools import Pools
from megaflow.cluster.shell import Shell
from megaflow.config.load import load_config
from megaflow.inference.fleet import Fleet
from megaflow.preflight.setup import prepare
from megaflow.run.launch import open_run

REWARD = """
def compute_score(data_source, solution_str, ground_truth):
    return sum(character.isupper() for character in solution_str) / 4
"""
_MOST_IDLE = 6  # of a kind; each holds about 1 GB while other tests run


def _stop(shell):
    """The worker goes in the same call. A failed run's queued call would wait for ever in a stopped engine."""
    failure = shell.call("stop", ())
    vars(shell).pop("worker", None)
    return failure


def _forget_the_run(shell):
    """Each gloo group has a polling thread until it is collected, and enough of them starve the machine."""
    gc.collect()
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        del os.environ[name]


def _answers(shell):
    try:
        return ray.get(shell.__ray_ready__.remote(), timeout=10)
    except ray.exceptions.RayError:
        return False


class WarmShells:
    """Hands the same Ray actors to one run after another, so that each imports its engine only once."""

    def __init__(self):
        self.idle, self.busy = defaultdict(list), []

    def spawn(self, worker_class, node):
        idle = self.idle[worker_class]
        while idle and not _answers(idle[-1]):
            ray.kill(idle.pop())
        shell = idle.pop() if idle else ray.remote(Shell).options(num_cpus=0).remote()
        self.busy.append((worker_class, shell))
        return shell

    def take_back(self):
        stops = [(worker_class, shell, shell.__ray_call__.remote(_stop)) for worker_class, shell in self.busy]
        self.busy = []
        for worker_class, shell, stop in stops:
            try:
                is_reusable = ray.get(stop, timeout=10) is None
            except ray.exceptions.RayError:
                is_reusable = False
            if is_reusable and len(self.idle[worker_class]) < _MOST_IDLE:
                shell.__ray_call__.remote(_forget_the_run)
                self.idle[worker_class].append(shell)
            else:
                ray.kill(shell)


def write_rows(path, prompts):
    rows = [
        {"prompt": [{"role": "user", "content": text}], "data_source": "toy", "reward_model": {"ground_truth": "7"}}
        for text in prompts
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tiny_overrides(model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "reward.py").write_text(REWARD)
    return [
        f"model.path={model}",
        f"data.train_files={write_rows(folder / 'train.jsonl', [f'{n}+{n**n}=' for n in range(1, 9)])}",
        "data.train_batch_size=4",
        "data.max_response_length=12",
        f"reward.custom_reward_function.path={folder / 'reward.py'}",
        "algorithm.adv_estimator=grpo",
        "actor.optim={lr:1e-3,eps:1e-5}",
        "critic.optim={lr:1e-3,eps:1e-5}",
        "actor.ppo_max_token_len_per_gpu=64",
        "rollout.n=4",
        "rollout.deterministic=true",
        "rollout.checkpoint_engine.update_weights_bucket_megabytes=0.05",
        "trainer.total_training_steps=3",
        f"trainer.default_local_dir={folder / 'run'}",
    ]


def tiny_setup(model, folder, *overrides):
    return prepare(load_config(None, [*tiny_overrides(model, folder), *overrides]))


def returning_shells(shells):
    """Within this, a cluster that closes hands its workers back first."""
    close = Pools.close

    def stop_workers_first(pools):
        shells.take_back()  # they are outside the placement group, whose removal ends a real run's workers
        close(pools)

    return patch.object(Pools, "close", stop_workers_first)


@contextmanager
def opened(shells, setup):
    with returning_shells(shells), open_run(setup) as run:
        yield run


def tiny_run(shells, model, folder, *overrides):
    return opened(shells, tiny_setup(model, folder, *overrides))


def recipe_setup(recipe, model, folder, *overrides):
    return prepare(
        load_config(recipe, [f"model.path={model}", f"trainer.default_local_dir={folder / 'run'}", *overrides])
    )


def train_recipe(shells, recipe, model, folder, *overrides):
    """The rows of metrics.jsonl."""
    with opened(shells, recipe_setup(recipe, model, folder, *overrides)) as run:
        run.setup.flow(run)
    return read_metrics(folder / "run")


def train(shells, model, folder, *overrides):
    """The rows of metrics.jsonl."""
    with tiny_run(shells, model, folder, *overrides) as run:
        run.setup.flow(run)
    return read_metrics(folder / "run")


def read_metrics(run_folder):
    return [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().splitlines()]


def on_workers(role, function):
    """`function(worker)` in each of a role's processes."""
    return ray.get([shell.__ray_call__.remote(lambda shell: function(shell.worker)) for shell in role.group._shells])


def in_new_schedulers(monkeypatch, role, function, *arguments):
    """Calls `function(loader, *arguments)` in the schedulers of a role's last replica on a CPU, once it has started."""

    def teach(shell):
        from megaflow.engines.sglang.loader import Loader

        Loader.from_test = function  # the schedulers are forked, and inherit it

    def call(shell):
        shell.worker.engine.in_schedulers("from_test", *arguments)

    def launch(fleet, replicas, launch=Fleet._launch):
        if fleet._group.name == role:
            fleet._group.wait_until_up()
            ray.get(fleet._group._shells[-1].__ray_call__.remote(teach))
        return launch(fleet, replicas)

    def finish_start(fleet, *arguments, finish_start=Fleet._finish_start):
        finish_start(fleet, *arguments)
        if fleet._group.name == role:
            ray.get(fleet._group._shells[-1].__ray_call__.remote(call))

    monkeypatch.setattr(Fleet, "_launch", launch)
    monkeypatch.setattr(Fleet, "_finish_start", finish_start)


def megatron(role, tp=1, pp=1, ep=1):
    sizes = f"tensor_model_parallel_size:{tp},pipeline_model_parallel_size:{pp},expert_model_parallel_size:{ep}"
    return f"{role}.megatron={{{sizes}}}"
