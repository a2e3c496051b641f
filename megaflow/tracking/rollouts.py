"""What a run keeps of its responses: a few records for people to read, and whole batches to train on again.

A file holds what `sample` returned, so that a flow can be given it again. What the flow computed from it is there only
to be read.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megaflow.algorithms.failures import AGENT, ERROR, FAILURE, INFRASTRUCTURE, POLICY, TIMEOUT
from megaflow.batch import Batch
from megaflow.checkpoint.manifest import checksum
from megaflow.config.schema.trainer import TrainerConfig
from megaflow.data.batch_files import write_batch
from megaflow.errors import RunError
from megaflow.tracking.folder import new_replaced_folder
from megaflow.tracking.metrics import episode_fields

ROLLOUT_DIR = "trainer.rollout_data_dir"
VALIDATION_DIR = "trainer.validation_data_dir"
_NAMES = {
    ROLLOUT_DIR: re.compile(r"([1-9][0-9]*)(\.jsonl|(_[1-9][0-9]*)?(\.unscored)?\.parquet)"),
    VALIDATION_DIR: re.compile(r"(0|[1-9][0-9]*)\.jsonl"),
}
_LEDGER = ".written"

COMPUTED_COLUMNS = "old_log_probs", "ref_log_probs", "values", "rewards", "advantages", "returns"
_STATUS_OF_FAILURE = {
    TIMEOUT: "reward_timeout",
    ERROR: "reward_error",
    INFRASTRUCTURE: "left_out",
    POLICY: "policy_error",
    AGENT: "agent_error",
}
_SAMPLED_LATER = "greedy_score"  # ReMax's baseline, which takes a sampler too
_KEPT_SAMPLES = 16


class StepFiles:
    """Writes each step's files into folders of the user's choice, which may hold other files too.

    It replaces and moves only the run's own files. The run folder keeps the name and the checksum of each.
    """

    def __init__(self, trainer: TrainerConfig, run_folder: Path) -> None:
        chosen = {ROLLOUT_DIR: trainer.rollout_data_dir, VALIDATION_DIR: trainer.validation_data_dir}
        self.folders = {key: Path(path).expanduser() for key, path in chosen.items() if path}
        self._ledger = run_folder / _LEDGER
        ledgers = [*run_folder.glob(_LEDGER), *run_folder.glob(f"val_only/*/{_LEDGER}")]
        self._own = {line for ledger in ledgers for line in ledger.read_text(errors="replace").splitlines()}

    def named_as_steps(self, key: str) -> dict[Path, int]:
        """Return the step of each file that has a name which the run would use, whoever wrote it."""
        matches = {path: _NAMES[key].fullmatch(path.name) for path in sorted(self.folders[key].glob("*"))}
        return {path: int(match[1]) for path, match in matches.items() if match}

    def is_own(self, path: Path) -> bool:
        return bool(self._own) and path.is_file() and f"{checksum(path)} {path.name}" in self._own

    def adopt(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._enter(path, path.name)

    def set_aside_after(self, step: int) -> Iterator[Path]:
        """Move the run's files of later steps into new subfolders, which it yields, so that two histories never mix."""
        for key, folder in self.folders.items():
            if later := [path for path, its in self.named_as_steps(key).items() if its > step and self.is_own(path)]:
                aside = new_replaced_folder(folder)
                for path in later:
                    path.rename(aside / path.name)
                yield aside

    def write(self, key: str, name: str, fill: Callable[[Path], None]) -> None:
        """Have `fill` write a file, which appears under its name only when it is whole."""
        path = self.folders[key] / name
        partial = path.with_name(f".{name}.partial")
        try:
            if path.exists() and not self.is_own(path):
                raise RunError(f"{path} was not written by this run, which would replace it; choose another {key}")
            try:
                fill(partial)
                self._enter(partial, name)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise RunError(f"cannot write {path}, in {key}: {error.strerror or error}") from None

    def _enter(self, content: Path, name: str) -> None:
        line = f"{checksum(content)} {name}"
        with self._ledger.open("a") as ledger:
            ledger.write(f"\n{line}")  # a kill may have left the last line short
        self._own.add(line)


def rollout_file(folder: Path, step: int, call: int = 1) -> Path:
    """Return the file of a step's rollouts. `call` counts the flow's calls of `sample` within the step."""
    return folder / (f"{step}.parquet" if call == 1 else f"{step}_{call}.parquet")


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("*.parquet") if re.fullmatch("[1-9][0-9]*", path.stem))


def statuses(batch: Batch) -> list[str]:
    """Say how each response ended: `completed`, `truncated`, or the kind of its failure."""
    failures = [_STATUS_OF_FAILURE.get(verdict.get(FAILURE)) for verdict in batch["verdict"]]
    are_cut_off = batch.listed("truncated", False)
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
                results = logged.only_present(*COMPUTED_COLUMNS, _SAMPLED_LATER)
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
        if batch.is_scored:
            batch = batch.join(status=statuses(batch))
        else:  # it can be read, but no run can train on it
            path = path.with_suffix(".unscored.parquet")
        self._files.write(ROLLOUT_DIR, path.name, partial(write_batch, batch=batch))


def few_groups(batch: Batch) -> Batch:
    """Return about 16 responses, in at least two groups: from the one whose scores differ most to the flattest."""
    episodes = batch.rows_by_episode()
    firsts = batch.by_episode()
    groups = firsts.rows_by_group()
    scores = firsts["score"].tolist()
    groups.sort(key=lambda group: min(scores[each] for each in group) - max(scores[each] for each in group))
    wanted = max(_KEPT_SAMPLES // max(map(len, groups), default=1), 2)
    places = np.linspace(0, len(groups) - 1, min(wanted, len(groups))).round()
    chosen = [groups[int(place)] for place in places]
    return batch.select(row for group in chosen for episode in group[:_KEPT_SAMPLES] for row in episodes[episode])


def training_records(step: int, batch: Batch, tokenizer: Any) -> list[dict[str, Any]]:
    episodes = batch.by_episode()
    # A reward may return values under these names, and then its own stay.
    facts: dict[str, list[Any]] = {"status": statuses(episodes)}
    facts |= {name: episodes.listed(name, None) for name in episodes.only_present("data_source", "group").columns}
    if "advantages" in batch:
        facts["advantage"] = _mean_advantages(batch)
    texts = {
        "question": episodes["question"],
        "input": tokenizer.batch_decode(episodes["prompts"].tolist(), skip_special_tokens=True),
        "output": episodes["text"],
        "gts": episodes["ground_truth"],
    } | episode_fields(episodes)
    return [
        _row_of(facts, row) | verdict | {"step": step} | _row_of(texts, row)
        for row, verdict in enumerate(episodes["verdict"])
    ]


def _mean_advantages(batch: Batch) -> list[float]:
    """Return each episode's mean over its trained tokens."""
    mask = batch["response_mask"]
    totals = mask.like(batch["advantages"].values * mask.values).sum()
    counts = mask.sum()
    return [float(totals[rows].sum() / counts[rows].sum().clamp(min=1)) for rows in batch.rows_by_episode()]


def _row_of(columns: dict[str, list[Any]], row: int) -> dict[str, Any]:
    return {name: column[row] for name, column in columns.items()}
