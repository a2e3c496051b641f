"""The built-in RL flow, which also writes down what its processes hold at the start and after each step's sync."""

import json

from megaflow.extend import flow
from megaflow.flows.rl import rl
from tests.support.runs import on_workers


def _counters(worker):
    from null_gpu.counters import read_counters

    return read_counters().as_dict()


def _write_down(run, name):
    folder = run.folder.path.parent / "seen" / name
    folder.mkdir(parents=True)

    def save_parameters(worker):
        worker.engine.server.save_sharded_model(path=str(folder), pattern=None, max_size=None)

    on_workers(run.rollout, save_parameters)
    trainers = {role.name: on_workers(role, _counters) for role in run.roles if role is not run.rollout}
    released = on_workers(run.rollout, lambda worker: sorted(worker.engine._released))
    (folder / "processes.json").write_text(json.dumps({"trainers": trainers, "released": released}))


@flow(rl.roles, faults=rl.faults)
def watched(run):
    steps = run.steps

    def watched_steps():
        for prompts in steps():
            yield prompts
            _write_down(run, str(run.step))

    _write_down(run, f"start-{run.step}")
    run.steps = watched_steps
    rl(run)
