"""Saved rollouts: each batch that a run has sampled, with its ids, log-probs, scores and advantages.

A file holds what `sample` returned, so that a flow can be given it again. What the flow computed from it is there only
to be read.
"""

import re
from collections import Counter
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megaflow.algorithms.failures import AGENT, ERROR, FAILURE, INFRASTRUCTURE, POLICY, TIMEOUT
from megaflow.batch import Batch
from megaflow.data.batch_files import write_batch
from megaflow.tracking.step_files import ROLLOUT_DIR, StepFiles

COMPUTED_COLUMNS = "old_log_probs", "ref_log_probs", "values", "rewards", "advantages", "returns"
_STATUS_OF_FAILURE = {
    TIMEOUT: "reward_timeout",
    ERROR: "reward_error",
    INFRASTRUCTURE: "left_out",
    POLICY: "policy_error",
    AGENT: "agent_error",
}
_SAMPLED_LATER = "greedy_score"  # ReMax's baseline, which takes a sampler too


def rollout_file(folder: Path, step: int, call: int = 1) -> Path:
    """A flow of your own may call `sample` several times in a step."""
    return folder / (f"{step}.parquet" if call == 1 else f"{step}_{call}.parquet")


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("*.parquet") if re.fullmatch("[1-9][0-9]*", path.stem))


def statuses(batch: Batch) -> list[str]:
    """Say how each response ended: `completed`, `truncated`, or the kind of its failure."""
    failures = [_STATUS_OF_FAILURE.get(verdict.get(FAILURE)) for verdict in batch["verdict"]]
    are_cut_off = batch["truncated"].tolist() if "truncated" in batch else [False] * len(batch)
    return [
        failure or ("truncated" if is_cut_off else "completed")
        for failure, is_cut_off in zip(failures, are_cut_off, strict=True)
    ]


class _Unwritten(NamedTuple):
    path: Path
    sampled: Batch
    scores: Future[Batch] | None


class RolloutWriter:
    """A batch is written when the flow logs it. If that never comes, as in a step that fails, `flush` writes it."""

    def __init__(self, files: StepFiles) -> None:
        self._files = files
        self._folder = files.folders[ROLLOUT_DIR]
        self._calls: Counter[int] = Counter()  # by step
        self._unwritten: list[_Unwritten] = []

    def keep(self, step: int, sampled: Batch, scores: Future[Batch] | None) -> None:
        self._calls[step] += 1
        self._unwritten.append(_Unwritten(rollout_file(self._folder, step, self._calls[step]), sampled, scores))

    def add_results(self, logged: Batch) -> None:
        """Write the batch that has these very responses, with what the flow has computed for them."""
        for index, unwritten in enumerate(self._unwritten):
            if unwritten.sampled["responses"] is logged.columns.get("responses"):
                results = logged.only(*(name for name in (*COMPUTED_COLUMNS, _SAMPLED_LATER) if name in logged))
                self._write(self._unwritten.pop(index), results)
                return

    def flush(self) -> None:
        while self._unwritten:
            self._write(self._unwritten.pop(), None)

    def _write(self, unwritten: _Unwritten, results: Batch | None) -> None:
        scores = unwritten.scores
        has_scores = scores is not None and scores.done() and not scores.cancelled() and not scores.exception()
        batch = unwritten.sampled.join(scores if has_scores else None, results)
        path = unwritten.path
        if "verdict" in batch:
            batch = batch.join(status=statuses(batch))
        else:  # it can be read, but no run can train on it
            path = path.with_suffix(".unscored.parquet")
        self._files.write(ROLLOUT_DIR, path.name, partial(write_batch, batch=batch))
