"""What several tests of cluster share."""

from tests.support.runs import read_metrics

ENDLESS = "trainer.total_training_steps=10000"


def course(run_folder):
    rows = read_metrics(run_folder)
    return [{name: value for name, value in row.items() if not name.startswith(("timing", "perf"))} for row in rows]
