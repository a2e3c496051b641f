"""Runs whichever flow the config names."""

from megaflow.flows.run import Run


def rl(run: Run) -> None:
    run.setup.flow(run)
