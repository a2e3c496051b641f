"""The files that a run writes for each step into folders of the user's choice, which may hold other files too."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from megaflow.checkpoint.manifest import checksum
from megaflow.config.schema.trainer import TrainerConfig
from megaflow.errors import RunError
from megaflow.tracking.folder import new_replaced_folder

ROLLOUT_DIR = "trainer.rollout_data_dir"
VALIDATION_DIR = "trainer.validation_data_dir"
_NAMES = {
    ROLLOUT_DIR: re.compile(r"([1-9][0-9]*)(\.jsonl|(_[1-9][0-9]*)?(\.unscored)?\.parquet)"),
    VALIDATION_DIR: re.compile(r"(0|[1-9][0-9]*)\.jsonl"),
}
_LEDGER = ".written"


class StepFiles:
    """Writes and moves only the run's own files. The run folder keeps the name and the checksum of each."""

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
