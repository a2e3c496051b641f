"""One short run of the tiny task through the real loop, and what `doctor --run` observes of it."""

import io
import json
import sys
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

from megaflow.cluster.pools import Residence
from megaflow.config.keys import with_values
from megaflow.config.load import load_config
from megaflow.environment import changed_environment
from megaflow.errors import RunError
from megaflow.inference.worker import RolloutWorker
from megaflow.preflight.setup import prepare
from megaflow.run.launch import open_run
from megaflow.run.loop import Run

_INDENT = "    "


@dataclass
class TinyRun:
    folder: Path
    failure: str = ""
    sync_failure: str = ""
    path_failure: str = ""
    gap_limit: float = 0
    seconds: float = 0
    steps: list[dict[str, Any]] = field(default_factory=list)  # each one's metrics

    @property
    def first_weights(self) -> Path:
        return self.folder / "first_weights"

    @property
    def last_weights(self) -> Path:
        return self.folder / "last_weights"


class _Echo(io.StringIO):
    """Writes text to a log, and shows it on a console too, indented so that it stands apart from the findings."""

    def __init__(self, log: TextIO, console: TextIO) -> None:
        super().__init__()
        self._log = log
        self._console = console
        self._is_at_line_start = True

    def write(self, text: str) -> int:
        if not self._log.closed:  # a library's logger may keep this stream beyond the run
            self._log.write(text)
        for piece in text.splitlines(keepends=True):
            if self._is_at_line_start:
                self._console.write(_INDENT)
            self._console.write(piece)
            self._is_at_line_start = piece.endswith("\n")
        return len(text)

    def flush(self) -> None:
        self._console.flush()


def run_tiny(folder: Path, overrides: list[str]) -> TinyRun:
    """Train the tiny task. A failure is recorded, not raised. What the run prints goes to stderr and to its folder."""
    observed = TinyRun(folder)
    began = time.monotonic()
    folder.mkdir(exist_ok=True)
    with (folder / "driver.log").open("w", buffering=1, errors="backslashreplace") as log:
        output = _Echo(log, sys.stderr)
        # The question is about this node, and not about a cluster that it may be in.
        with redirect_stdout(output), redirect_stderr(output), changed_environment({"RAY_ADDRESS": None}):
            try:
                _train(observed, overrides)
            except Exception as error:
                traceback.print_exc(file=log)
                observed.failure = _in_one_line(error)
    observed.seconds = time.monotonic() - began
    return observed


def _train(observed: TinyRun, overrides: list[str]) -> None:
    setup = prepare(load_config(None, overrides))
    assert setup.config.trainer.max_logprob_gap
    observed.gap_limit = setup.config.trainer.max_logprob_gap
    # The gap is judged afterwards, so that a wide one does not keep the other checks from running.
    values = {"trainer.max_logprob_gap": None, "trainer.default_local_dir": str(observed.folder)}
    with open_run(replace(setup, config=with_values(setup.config, values))) as run:
        try:
            run.rollout.check_paths(observed.gap_limit, run.actor)
        except RunError as error:
            observed.path_failure = " ".join(str(error).splitlines()[:2])
        run.actor.export(observed.first_weights).result()
        setup.flow(run)
        run.actor.export(observed.last_weights).result()
        try:
            _verify_sync(run, observed.last_weights)
        except RunError as error:
            observed.sync_failure = _in_one_line(error)
    observed.steps = [json.loads(line) for line in (observed.folder / "metrics.jsonl").read_text().splitlines()]


def _verify_sync(run: Run, exported: Path) -> None:
    rollout = run.rollout
    rollout.load_weights(run.actor).result()  # on a shared GPU, the export has released the engine's weights
    rollout.submit(
        "verify", Residence.WEIGHTS, lambda: rollout.group.call(RolloutWorker.verify, exported).result()
    ).result()


def _in_one_line(error: Exception) -> str:
    """Shorten a failure to one line. The first line of a worker's failure says who failed, and the last says why."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(dict.fromkeys([lines[0], lines[-1].strip()]))
