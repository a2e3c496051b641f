"""The built-in RL flow, which also writes down what its processes hold at the start and after each step's sync."""

import json
from concurrent.futures import FIRST_COMPLETED, wait

import numpy as np

from megaflow.cluster.pools import Residence
from megaflow.extend import flow
from megaflow.flows.rl import rl
from megaflow.sampling.messages import Request, Sampling
from tests.support.runs import on_workers


def _counters(worker):
    from null_gpu.counters import read_counters

    return read_counters().as_dict()


def _write_down(run, name):
    folder = run.folder.path.parent / "seen" / name
    folder.mkdir(parents=True)

    def save_parameters(role, target):
        def save(worker):
            own = target / f"tier-{worker.place.tier}" if worker.place.tier else target
            own.mkdir(exist_ok=True)
            worker.engine.server.save_sharded_model(path=str(own), pattern=None, max_size=None)

        on_workers(role, save)

    save_parameters(run.rollout, folder)
    trainers = {role.name: on_workers(role, _counters) for role in run.roles if role is not run.rollout}
    released = on_workers(run.rollout, lambda worker: sorted(worker.engine._released))
    (folder / "processes.json").write_text(json.dumps({"trainers": trainers, "released": released}))
    if run.config.judge.model_path:
        judge = run["judge"]
        (folder / "judge").mkdir()
        assert on_workers(judge, lambda worker: sorted(worker.engine._released)) == [["kv_cache", "weights"]]
        judge.submit("judge", Residence.ALL, lambda: save_parameters(judge, folder / "judge")).result()
        run.rollout.load_weights(run.actor).result()


def _interrupt_responses(run):
    """Holds some responses open from step 2 until its sync, and writes down how many versions each has in the end."""
    sample = run.feed.sample
    rollout = run.rollout
    futures = []

    def begin():
        futures.extend(rollout.generator.submit([[Request(np.array([5, 6]), Sampling(64), n)] for n in range(24)]))
        wait(futures, 300, FIRST_COMPLETED)
        rollout._pause()

    def end():
        versions = [1 + len(future.result(300).later_versions) for future in futures]
        (run.folder.path.parent / "seen/versions.json").write_text(json.dumps(versions))

    def interrupting(prompts, step):
        sampled = sample(prompts, step)
        if step > 1:
            rollout.serve("gen", begin if step == 2 else end).result()
        return sampled

    run.feed.sample = interrupting


@flow(rl.roles, faults=rl.faults)
def watched(run):
    steps = run.steps

    def watched_steps():
        for prompts in steps():
            yield prompts
            _write_down(run, str(run.step))

    if run.config.algorithm.max_staleness:
        _interrupt_responses(run)
    _write_down(run, f"start-{run.step}")
    run.steps = watched_steps
    rl(run)
