"""The checkpoints in a run folder: publishing, finding and pruning them."""

import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaflow.atomic import write_atomically
from megaflow.checkpoint.carried import CARRIED
from megaflow.checkpoint.manifest import MANIFEST, DamagedCheckpoint, publish, read_manifest, verify

LATEST = "latest_checkpointed_iteration.txt"
BEST = "best_checkpointed_iteration.txt"
# Marks a folder that megaflow is writing or removing. One with neither this nor a manifest is someone else's.
_UNFINISHED = ".unfinished"
# In the manifest of a checkpoint that no one asked for, such as one by the clock. It is kept until the next.
AUTOMATIC = "is_automatic"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        return cls(folder, read_manifest(folder))

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def is_automatic(self) -> bool:
        return bool(self.manifest.get(AUTOMATIC))

    @property
    def has_samples(self) -> bool:
        return (self.folder / CARRIED).exists()


@dataclass(frozen=True)
class Retention:
    last: int | None = None  # None keeps all
    best_metric: str | None = None
    best_is_highest: bool = True


class Store:
    def __init__(self, run_folder: Path) -> None:
        self._root = run_folder

    def folders(self) -> dict[int, Path]:
        """Return every folder named as a step, whole or not, in order of step."""
        matches = (
            re.fullmatch(r"global_step_(0|[1-9]\d*)", path.name) for path in self._root.iterdir() if path.is_dir()
        )
        return dict(sorted((int(match[1]), self._root / match[0]) for match in matches if match))

    def latest(self, verified: bool = False) -> tuple[Checkpoint | None, list[str]]:
        """Return the last whole checkpoint, and why each later folder is not one. The manifests decide, not `LATEST`.

        Finding one that is `verified` reads all of its files.
        """
        skipped: list[str] = []
        for folder in reversed(self.folders().values()):
            try:
                if verified:
                    verify(folder)
                return Checkpoint.open(folder), skipped
            except DamagedCheckpoint as damage:
                skipped.append(str(damage))
        return None, skipped

    def holds_more_than_unfinished(self) -> bool:
        """Say whether a step's folder would be left after `remove_unfinished`, other than for files added to one."""
        return any(
            (folder / MANIFEST).exists() or (any(folder.iterdir()) and not (folder / _UNFINISHED).exists())
            for folder in self.folders().values()
        )

    def begin(self, step: int, roles: list[str]) -> Path:
        """Make the folder that the roles write below. It counts as a checkpoint only after `publish`."""
        folder = self._folder(step)
        folder.mkdir()
        (folder / _UNFINISHED).write_text(json.dumps({"roles": roles}))
        return folder

    def publish(self, step: int, facts: dict[str, Any]) -> None:
        publish(self._folder(step), {"step": step, **facts})
        (self._folder(step) / _UNFINISHED).unlink()

    def tidy(self, retention: Retention) -> None:
        """Point at the latest and the best checkpoints, and only then remove those that are not kept."""
        whole = list(self._whole())
        requested = [each for each in whole if not each.is_automatic]
        kept = (requested[-retention.last :] if retention.last else requested) + whole[-1:]
        sign = 1 if retention.best_is_highest else -1
        metric = retention.best_metric
        scored = [each for each in requested if each.manifest["metrics"].get(metric) is not None]
        best = max(scored, key=lambda each: sign * each.manifest["metrics"][metric], default=None)
        for name, target in (LATEST, whole[-1] if whole else None), (BEST, best):
            if target is None:
                (self._root / name).unlink(missing_ok=True)
            else:
                write_atomically(self._root / name, str(target.step))
        for checkpoint in whole:
            if checkpoint not in kept and checkpoint is not best and not checkpoint.folder.is_symlink():
                (checkpoint.folder / MANIFEST).replace(checkpoint.folder / _UNFINISHED)
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        """Remove what megaflow wrote of unfinished steps.

        Anything else in a step's folder stays, and the folder with it.
        """
        for folder in (folder for folder in self.folders().values() if not folder.is_symlink()):
            mark = folder / _UNFINISHED
            if mark.exists() and not (folder / MANIFEST).exists():
                # An empty mark is from a save that ended before it had written anything.
                for role in json.loads(mark.read_bytes() or "{}").get("roles", ()):
                    if (folder / role).exists():
                        shutil.rmtree(folder / role)
                for name in CARRIED, f".{MANIFEST}.partial":
                    (folder / name).unlink(missing_ok=True)
            mark.unlink(missing_ok=True)
            if not any(folder.iterdir()):
                folder.rmdir()

    def _folder(self, step: int) -> Path:
        return self._root / f"global_step_{step}"

    def _whole(self) -> Iterator[Checkpoint]:
        for folder in self.folders().values():
            try:
                yield Checkpoint.open(folder)
            except DamagedCheckpoint:
                continue
