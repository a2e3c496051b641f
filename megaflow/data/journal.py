"""The rows that an unfinished `generate` has sampled, on disk, so that a kill loses none of them."""

import fcntl
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from megaflow.errors import RunError, UserError


def journal_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished")


class Journal:
    """A line of settings, then a line for each finished row. Locked until `close`."""

    def __init__(self, output: Path, rows: int, settings: dict[str, Any]) -> None:
        self.folder = journal_folder(output)
        self._starts = np.zeros(rows, np.int64)  # of each row's line, or 0
        try:
            self.folder.mkdir(exist_ok=True)
            self._file = (self.folder / "responses.jsonl").open("a+b")
        except OSError as error:
            raise UserError(f"cannot write to {self.folder}: {error.strerror}") from None
        try:
            self._lock()
            self._read(json.loads(json.dumps(settings)))
        except BaseException:
            self.close()
            raise

    def missing(self) -> np.ndarray:
        return np.flatnonzero(self._starts == 0)

    def add(self, rows: dict[int, list[str]]) -> None:
        try:
            self._file.seek(0, os.SEEK_END)
            for row, responses in rows.items():
                self._starts[row] = self._file.tell()
                self._file.write(json.dumps([row, responses]).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise RunError(f"cannot write to {self.folder}: {error.strerror}") from None

    def responses(self, row: int) -> list[str]:
        self._file.seek(self._starts[row])
        return list(json.loads(self._file.readline())[1])

    def remove(self) -> None:
        self.close()  # first, because NFS keeps an open file's folder
        shutil.rmtree(self.folder, ignore_errors=True)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another megaflow generate is writing to {self.folder}") from None
        except OSError:  # a file system without locks
            pass

    def _read(self, settings: dict[str, Any]) -> None:
        self._file.seek(0)
        header = self._file.readline()
        first = self._file.readline()
        if not first.endswith(b"\n"):  # nothing was sampled, so any settings will do
            self._file.truncate(0)
            self._file.write(json.dumps(settings).encode() + b"\n")
            return
        try:
            earlier = json.loads(header)
            if changed := [name for name in settings if earlier.get(name) != settings[name]]:
                raise UserError(
                    f"{self.folder} holds responses that were sampled with another {' and '.join(changed)}; "
                    "go back to that, or remove the folder to start afresh"
                )
            end = self._file.seek(len(header))
            for line in self._file:
                if line.endswith(b"\n"):  # a kill may have cut the last one short
                    self._starts[json.loads(line)[0]] = end
                    end += len(line)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(f"{self.folder} is damaged; remove it to start afresh") from None
        self._file.truncate(end)
