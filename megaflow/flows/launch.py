"""Bring a run up on Ray, run its flow, and take it down again."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from megaflow.cluster.group import Site
from megaflow.cluster.pools import Pools
from megaflow.cluster.session import ray_session
from megaflow.flows.resume import NothingToDo, find_start
from megaflow.flows.rl import rl
from megaflow.flows.run import Run, results
from megaflow.flows.setup import Setup
from megaflow.roles.role import Stage
from megaflow.rollout.settings import nccl_environment
from megaflow.tracking.console import say
from megaflow.tracking.folder import RunFolder


def train(setup: Setup) -> None:
    try:
        with open_run(setup) as run:
            rl(run)
    except NothingToDo as reason:
        print(reason)


@contextmanager
def open_run(setup: Setup) -> Iterator[Run]:
    config, placement = setup.config, setup.placement
    with closing(RunFolder(config.trainer.default_local_dir)) as folder:
        resumed = find_start(setup, folder)
        folder.save_config(config)
        devices = sum(map(sum, placement.pools.values()))
        unit = "GPU(s)" if config.trainer.device == "cuda" else "CPU rank(s)"
        say(f"starting {', '.join(placement.pool_of_role)} on {devices} {unit}; the run folder is {folder.path}")
        with ray_session() as environment, closing(Pools(placement.pools, config.trainer.device)) as pools:
            if placement.pool_of_role["actor"] != placement.pool_of_role["rollout"]:
                environment = environment | nccl_environment(config.rollout)
            site = Site(config.trainer.device, environment, folder.logs)
            stage = Stage(pools, placement.pool_of_role, site, setup.engine.dtype)
            with closing(Run(setup, folder, stage, resumed, should_stop=lambda: False)) as run:
                yield run
                results([role.stop() for role in run.roles])
