"""Users' own Python files: rewards, flows, losses and the rest."""

import importlib.util
import linecache
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from megaflow.errors import UserError


class UserFile:
    """A file's text, read once on the driver. It can travel to workers, whose machines may not have the file."""

    def __init__(self, key: str, path: str, purpose: str) -> None:
        """The `purpose` is part of the module's name, which so cannot hide an installed one."""
        file = Path(path).expanduser()
        if file.suffix.lower() != ".py" or not file.is_file():
            raise UserError(f"{key}={file} is not a Python file")
        try:
            self._text = importlib.util.decode_source(file.read_bytes())
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise UserError(f"{key}: cannot read {file} as Python source: {error}") from None
        self.path = file
        self._on_driver = file.absolute()
        self._module_name = f"megaflow_{purpose}_{file.stem}"
        self._neighbours: dict[Path, bytes] = {}

    def mentions(self, words: str) -> bool:
        return words in self._text

    def load(self, given: Mapping[str, Any] | None = None) -> ModuleType:
        """Run the file, with the names in `given` already defined."""
        # A Ray job's working directory is somewhere else on each node.
        file = self._on_driver if self._on_driver.exists() else self.path.absolute()
        module = sys.modules[self._module_name] = ModuleType(self._module_name)
        vars(module).update(given or {}, __file__=str(file))
        linecache.cache[str(file)] = (len(self._text), None, self._text.splitlines(keepends=True), str(file))
        sys.path.append(str(file.parent))  # so that it can import the files beside it
        try:
            exec(compile(self._text, file, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
            place = f"{self.path}, line {lines[-1]}" if lines else self.path
            raise UserError(f"{place} fails on import: {type(error).__name__}: {error}") from None
        return module

    def load_by_value(self) -> ModuleType:
        """Run the file, but leave it and those beside it out of `sys.modules`, so that Ray sends their code along."""
        before = set(sys.modules) - {self._module_name}
        try:
            return self.load()
        finally:
            for name in set(sys.modules) - before:
                if name == self._module_name or (self._on_driver.parent / f"{name}.py").exists():
                    del sys.modules[name]

    def pack_neighbours(self) -> None:
        """On the driver, after `load`, take along the modules beside the file that are imported by now."""
        folder = self._on_driver.parent
        tops = {path.stem for path in folder.iterdir()} - {"megaflow"}
        for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
            stem = name.replace(".", "/")
            for path in Path(f"{stem}.py"), Path(stem, "__init__.py"):
                if (folder / path).is_file():
                    self._neighbours[path] = (folder / path).read_bytes()

    def unpack_neighbours(self, folder: Path) -> None:
        """On a worker, before `load`, write those modules out if the file's own folder is not there."""
        if not self._on_driver.exists() and not self.path.exists():
            for path, content in self._neighbours.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(content)
            sys.path.append(str(folder))


_loaded: dict[Path, ModuleType] = {}


def choose(key: str, value: str, built_in: Mapping[str, Any]) -> Any:
    """Return what a key names, which is one of `built_in` or `FILE.py:NAME`."""
    path, colon, name = value.rpartition(":")
    if colon:
        return load_object(path, name, key)
    if value not in built_in:
        ours = f"one of {', '.join(built_in)}, or " if built_in else ""
        raise UserError(f"{key}={value} should be {ours}FILE.py:NAME")
    return built_in[value]


def load_object(path: str, name: str, key: str) -> Any:
    file = Path(path).expanduser().absolute()
    if file not in _loaded:
        _loaded[file] = UserFile(key, path, "user").load_by_value()
    found = getattr(_loaded[file], name, None)
    if not callable(found):
        raise UserError(f"{key}: {path} has no function or class {name!r}")
    return found


def forget_user_files() -> None:
    """Begin a new run. Within one, a file is read only once, so that editing it does not change the job."""
    _loaded.clear()
