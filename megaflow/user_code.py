"""Functions and classes from users' own files."""

import importlib.util
import sys
import traceback
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from megaflow.errors import UserError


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
    file = Path(path).expanduser()
    if not file.is_file() or file.suffix != ".py":
        raise UserError(f"{key}: {path} is not a Python file")
    found = getattr(_load(file.absolute(), file.read_bytes()), name, None)
    if not callable(found):
        raise UserError(f"{key}: {path} has no function or class {name!r}")
    return found


@cache
def _load(file: Path, source: bytes) -> ModuleType:
    """The file and those beside it are left out of `sys.modules`, so that Ray sends their code to workers by value."""
    spec = importlib.util.spec_from_file_location(f"megaflow_user_{file.stem}", file)
    assert spec is not None
    before = set(sys.modules)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise UserError(f"{place} fails on import: {type(error).__name__}: {error}") from None
    finally:
        for name in set(sys.modules) - before:
            if name == spec.name or (file.parent / f"{name}.py").exists():
                del sys.modules[name]
    return module
