"""A folder with all that a job needs from this machine: the composed recipe, and the files that it names."""

import glob
import operator
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megaflow.config.keys import KEYS, with_values
from megaflow.config.recipe import RECIPES
from megaflow.config.saved import to_yaml
from megaflow.config.schema import Config
from megaflow.data.read.reasoning_gym import names_task
from megaflow.errors import UserError

RECIPE = "recipe.yaml"
_MAX_MEGABYTES = 100
_FOLDER_KEYS = "_dir", "rollouts_from", "save_path"
_CODE = re.compile(r"(.+\.py)(:\w+)?", re.DOTALL)


def write_bundle(config: Config, folder: Path) -> None:
    """Write a job's files.

    The job runs in a temporary copy of the folder, so a relative path is either shipped or made absolute.
    """
    bundle = _Bundle(folder)
    values = {key: bundle.relocated(key, operator.attrgetter(key)(config)) for key in KEYS}
    (folder / RECIPE).write_text(to_yaml(with_values(config, values), keep_secrets=True), encoding="utf-8")


class _Bundle:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes = 0
        self._homes: dict[Path, Path] = {}  # of the folders that shipped files are from

    def relocated(self, key: str, value: Any) -> Any:
        if key in KEYS and key.endswith("_files") and value:
            patterns = value if isinstance(value, list | tuple) else [value]
            return [path for pattern in patterns for path in self._data(key, str(pattern))]
        if isinstance(value, dict):
            return {name: self.relocated(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.relocated(key, item) for item in value]
        if not isinstance(value, str) or not value:
            return value
        if code := _CODE.fullmatch(value):
            return self._code(key, code[1]) + (code[2] or "")
        is_local = (key in KEYS and key.endswith(_FOLDER_KEYS)) or (
            key.endswith("path") and glob.glob(glob.escape(value))
        )
        return str(Path(value).absolute()) if is_local and not value.startswith("~") else value

    def _data(self, key: str, pattern: str) -> list[str]:
        """An absolute path is the cluster's own, unless it leads into this installation."""
        if names_task(pattern) or (pattern.startswith(("/", "~")) and not Path(pattern).is_relative_to(RECIPES)):
            return [pattern]
        matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise UserError(f"{key}: no file here matches {pattern}; for files on the cluster, give an absolute path")
        return [self._ship(key, Path(match)) for match in matches]

    def _code(self, key: str, name: str) -> str:
        path = Path(name).expanduser()
        if not path.is_file():
            if key in KEYS and not path.is_absolute():
                raise UserError(f"{key}: {name} is not a file here; for one on the cluster, give an absolute path")
            return name
        for module in _importable(path.parent):
            self._ship(key, module, path.parent)
        return self._ship(key, path)

    def _ship(self, key: str, path: Path, root: Path | None = None) -> str:
        root = root or path.parent
        home = self._homes.setdefault(root.resolve(), Path("shipped", str(len(self._homes))))
        name = home / path.relative_to(root)
        if not (self._folder / name).exists():
            try:
                self._bytes += path.stat().st_size
                if self._bytes > _MAX_MEGABYTES << 20:
                    raise UserError(
                        f"{key}: with {path}, the job's files are over {_MAX_MEGABYTES} MB; "
                        "put the data where the cluster can read it, and give its absolute path"
                    )
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self._folder / name)
            except OSError as error:
                raise UserError(f"{key}: cannot ship {path}: {error.strerror}") from None
        return str(name)


def _importable(folder: Path) -> Iterator[Path]:
    """Return the modules and packages in a folder, which a file in it may import."""
    packages = (marker.parent for marker in folder.glob("*/__init__.py"))
    modules = [*folder.glob("*.py"), *(module for package in packages for module in package.rglob("*.py"))]
    return filter(Path.is_file, modules)
