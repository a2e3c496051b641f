"""Functions and classes from users' own files."""

import importlib.util
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from megaflow.errors import UserError

_loaded: dict[Path, ModuleType] = {}


def choose(key: str, value: str, built_in: Mapping[str, Any]) -> Any:
    """What a key names: one of ours, or `file.py:name`."""
    path, colon, name = value.rpartition(":")
    if colon:
        return load_object(path, name, key)
    if value not in built_in:
        raise UserError(
            f"{key}={value} should be {f'one of {", ".join(built_in)}, or ' if built_in else ''}FILE.py:NAME"
        )
    return built_in[value]


def load_object(path: str, name: str, key: str) -> Any:
    file = Path(path).expanduser().absolute()
    if file not in _loaded:
        if not file.is_file() or file.suffix != ".py":
            raise UserError(f"{key}: {path} is not a Python file")
        _loaded[file] = _load(file)
    found = getattr(_loaded[file], name, None)
    if not callable(found):
        raise UserError(f"{key}: {path} has no function or class {name!r}")
    return found


def forget_user_files() -> None:
    """For a new run. Within one, a file is read only once, so that editing it does not change a job that is running."""
    _loaded.clear()


def run_file(source: str | bytes, file: Path, module: ModuleType, shown_as: Path) -> None:
    sys.path.append(str(file.parent))  # so that it can import the files beside it
    try:
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{shown_as}, line {lines[-1]}" if lines else shown_as
        raise UserError(f"{place} fails on import: {type(error).__name__}: {error}") from None


def _load(file: Path) -> ModuleType:
    """The file and those beside it are left out of `sys.modules`, so that Ray sends their code to workers by value."""
    spec = importlib.util.spec_from_file_location(f"megaflow_user_{file.stem}", file)
    assert spec is not None
    before = set(sys.modules)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        run_file(file.read_bytes(), file, module, shown_as=file)
    finally:
        for name in set(sys.modules) - before:
            if name == spec.name or (file.parent / f"{name}.py").exists():
                del sys.modules[name]
    return module
