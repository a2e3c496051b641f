"""The built-in RL flow, after which SGLang's own loader has to make of the export what the sync has left."""

from megaflow.extend import flow
from megaflow.flows.rl import rl
from megaflow.inference.worker import RolloutWorker


@flow(rl.roles, faults=rl.faults)
def verified(run):
    rl(run)
    run.rollout.load_weights(run.actor).result()
    run.rollout.group.call(RolloutWorker.verify, run.folder.path / "final").result()
    print("SGLang's own loader agrees")
