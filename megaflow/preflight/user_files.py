"""Find the users' files that a config leads to: those that its keys name, and those that they import or name in turn.

Nothing is run, so an import inside a function counts too, and the result is the same in every process.
"""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megaflow.config.keys import KEYS

_MOST_BYTES = 1 << 26
_YAML_SUFFIXES = ".yaml", ".yml", ".json"
_OUTPUT_SUFFIXES = ".log", ".out", ".db", ".sqlite", ".sqlite3"  # users' code writes these as it runs
_NAMING_MODULES = "rollout.agent.function", "rollout.agent.environment"
_DOTTED_NAME = re.compile(r"\w+(\.\w+)*[.:]\w+")


class FoundFile(NamedTuple):
    label: str  # the key that names it, or else its name as another file has it
    path: Path
    content: bytes
    is_source: bool  # a file that is only an argument to users' code may hold anything, such as credentials


def find_user_files(values: Mapping[str, Any]) -> list[FoundFile]:
    """Return the files behind some keys' values, followed by the further files that those lead to."""
    found = []
    roots = {}  # where each one's imports are looked for
    for key, value in values.items():
        for text in _texts(value):
            if (path := _named_file(text, Path())) and path.suffix not in _OUTPUT_SUFFIXES:
                found.append(FoundFile(key, path, path.read_bytes(), key in KEYS or path.suffix == ".py"))
                roots[path] = path.parent
            elif key in _NAMING_MODULES and _DOTTED_NAME.fullmatch(text):
                for path in _module_files(text.replace(":", "."), Path()):
                    found.append(FoundFile(str(path), path, path.read_bytes(), True))
                    roots[path] = Path()
    seen = {file.path.resolve() for file in found}
    for file in found:  # it grows on the way
        for root, path in _files_used_by(file, roots[file.path]):
            if path.resolve() not in seen:
                seen.add(path.resolve())
                roots[path] = root
                found.append(FoundFile(str(path.relative_to(root)), path, path.read_bytes(), path.suffix == ".py"))
    return found


def _files_used_by(file: FoundFile, root: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each file with the folder that it is imported from."""
    if file.path.suffix.lower() == ".py":
        for name in _imported_names(file, root):
            for folder in dict.fromkeys((root, Path())):
                yield from ((folder, path) for path in _module_files(name, folder))
    elif file.is_source and file.path.suffix.lower() in _YAML_SUFFIXES:
        try:
            tree = yaml.safe_load(file.content)
        except (yaml.YAMLError, ValueError, RecursionError):  # its own reader reports that
            return
        for text in _texts(tree):
            if path := _named_file(text, Path()) or _named_file(text, root):
                yield path.parent, path
            elif _DOTTED_NAME.fullmatch(text):
                for folder in Path(), root:
                    yield from ((folder, path) for path in _module_files(text.replace(":", "."), folder))


def _imported_names(file: FoundFile, root: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.content)
    except (SyntaxError, ValueError, RecursionError):  # its own reader reports that
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.path.relative_to(root).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, (*package, node.module, alias.name))) for alias in node.names)


def _module_files(name: str, root: Path) -> Iterator[Path]:
    """Yield the files below `root` that importing a dotted name would run."""
    parts = name.split(".")
    if parts[0] == "megaflow":
        return
    for depth in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:depth])
        yield from filter(_is_readable, (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"))


def _named_file(text: str, folder: Path) -> Path | None:
    """Return the file that a path or `FILE.py:NAME` means, if there is one."""
    for name in text, text.rpartition(":")[0]:
        path = folder / os.path.expanduser(name) if "\0" not in name else folder
        if ("." in name or "/" in name) and _is_readable(path):
            return path
    return None


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and path.stat().st_size <= _MOST_BYTES


def _texts(tree: Any) -> Iterator[str]:
    pending = [tree]
    seen = set()  # YAML's aliases can repeat a list any number of times, or put it inside itself
    for value in pending:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value)
