"""A user's reward file, read once on the driver and carried to the workers, whose machines may not have it."""

import importlib.util
import linecache
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from megaflow.errors import UserError
from megaflow.user_code import run_file


class RewardFile:
    def __init__(self, key: str, path: str) -> None:
        file = Path(path).expanduser()
        if file.suffix.lower() != ".py" or not file.is_file():
            raise UserError(f"{key}={file} is not a Python file")
        try:
            self._text = importlib.util.decode_source(file.read_bytes())
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise UserError(f"{key}: cannot read {file} as Python source: {error}") from None
        self.path, self._on_driver = file, file.absolute()
        self._neighbours: dict[Path, bytes] = {}

    def load(self, given: Mapping[str, Any] | None = None) -> ModuleType:
        """Run the file, with the names in `given` already defined."""
        # A Ray job's working directory is somewhere else on each node.
        file = self._on_driver if self._on_driver.exists() else self.path.absolute()
        module = sys.modules[f"megaflow_reward_{file.stem}"] = ModuleType(f"megaflow_reward_{file.stem}")
        vars(module).update(given or {}, __file__=str(file))
        linecache.cache[str(file)] = (len(self._text), None, self._text.splitlines(keepends=True), str(file))
        run_file(self._text, file, module, shown_as=self.path)
        return module

    def pack_neighbours(self) -> None:
        """On the driver, after `load`: take along the modules beside the file that are imported by now."""
        folder = self._on_driver.parent
        tops = {path.stem for path in folder.iterdir()} - {"megaflow"}
        for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
            stem = name.replace(".", "/")
            for path in Path(f"{stem}.py"), Path(stem, "__init__.py"):
                if (folder / path).is_file():
                    self._neighbours[path] = (folder / path).read_bytes()

    def unpack_neighbours(self, folder: Path) -> None:
        """On a worker, before `load`."""
        if not self._on_driver.exists() and not self.path.exists():
            for path, content in self._neighbours.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(content)
            sys.path.append(str(folder))
