"""The results folder: `results.json`, and a folder for each part with its logs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from megaflow.atomic import write_atomically

# A part is "unfinished" from its start until its verdict, so that is also what a killed command leaves.
type State = Literal["passed", "failed", "unfinished"]


@dataclass
class Result:
    state: State = "unfinished"
    tries: int = 0
    seconds: float = 0
    findings: list[str] = field(default_factory=list)
    setting: str = ""  # the cards and the versions that it ran on


class Results:
    """Reads what earlier commands left in the folder, and writes each change at once."""

    def __init__(self, folder: Path, is_small: bool) -> None:
        self.folder = folder
        self.of_part: dict[str, Result] = {}
        self._file = folder / "results.json"
        self._is_small = is_small
        if not self._file.exists():
            return
        try:
            saved = json.loads(self._file.read_text())
            was_small = saved["small"]
            self.of_part = {name: Result(**result) for name, result in saved["parts"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{self._file} was not written by this command; name another folder") from None
        if was_small != is_small:
            raise ValueError(f"{folder} has results of another size; name another folder, or add or drop --small")

    def state(self, name: str) -> str:
        if name not in self.of_part:
            return "not run"
        return self.of_part[name].state

    def tries(self, name: str) -> int:
        return self.of_part.get(name, Result()).tries

    def log(self, name: str) -> Path:
        return self.folder / name / "output.log"

    def record(self, name: str, result: Result) -> None:
        self.of_part[name] = result
        parts = {name: asdict(result) for name, result in self.of_part.items()}
        write_atomically(self._file, json.dumps({"small": self._is_small, "parts": parts}, indent=2) + "\n")
