"""The users' files that agents are made from. Each is read once, so editing one does not change a running job."""

import importlib
import io
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megaflow.config.effort import limited_effort
from megaflow.config.secrets import learn_constants
from megaflow.errors import UserError
from megaflow.user_code import UserFile

_MOST_YAML_BYTES = 1 << 22
_INTERPOLATIONS = "A variable of the environment is ${oc.env:NAME}, and \\${ is the text ${"


class AgentFiles:
    """The files fill this as the check loads the agents, and it then travels to the workers.

    A module that goes by its dotted name is not in it: each worker imports that itself.
    """

    def __init__(self) -> None:
        self._python: dict[Path, UserFile] = {}
        self._yaml: dict[str, Any] = {}
        self._modules: dict[Path, ModuleType] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_modules": {}}

    def unpack_neighbours(self, folder: Path) -> None:
        for file in self._python.values():
            file.unpack_neighbours(folder)

    def module(self, key: str, path: str) -> ModuleType:
        known = Path(path).expanduser()
        if known not in self._modules:
            is_new = known not in self._python
            if is_new:
                self._python[known] = UserFile(key, path, "agent")
            self._modules[known] = self._python[known].load()
            learn_constants(self._modules[known])
            if is_new:
                self._python[known].pack_neighbours()
        return self._modules[known]

    def yaml(self, key: str, path: str) -> Any:
        if path not in self._yaml:
            self._yaml[path] = read_yaml(key, path)
        return self._yaml[path]

    def target(self, key: str, name: str, beside: Path | None = None) -> Any:
        """Return the function or class that `FILE.py:NAME` or `package.module.Name` means.

        It is looked for in the working directory, and `beside` the file that names it.
        """
        folders = [Path.cwd(), *([beside.expanduser().absolute()] if beside else [])]
        place, colon, own = name.rpartition(":")
        if colon and place.lower().endswith(".py"):
            is_beside = beside and not Path(place).expanduser().exists()
            module = self.module(key, str(beside / place) if beside and is_beside else place)
        else:
            place, _, own = name.rpartition(":" if colon else ".")
            if not place or name.lower().endswith(".py"):
                raise UserError(f"{key}: {name} should be FILE.py:NAME, or package.module.NAME")
            sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
            try:
                module = importlib.import_module(place)
            except (Exception, SystemExit) as error:
                raise UserError(f"{key}: {place} fails on import: {type(error).__name__}: {error}") from None
        found = getattr(module, own, None)
        if not callable(found):
            raise UserError(f"{key}: {place} has no function or class {own!r}")
        return found


def read_yaml(key: str, path: str) -> Any:
    """Read YAML or JSON as verl does, with OmegaConf, which resolves `${oc.env:X}` and takes `1e-6` for a number."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > _MOST_YAML_BYTES:
            raise UserError(f"{key}: {file} is over {_MOST_YAML_BYTES >> 20} MB")
        with limited_effort(str(file)):
            if file.suffix.lower() == ".json":  # which may have tabs, as YAML may not
                tree = OmegaConf.create(json.loads(file.read_bytes()))
            else:
                tree = OmegaConf.load(io.BytesIO(file.read_bytes()))
            return OmegaConf.to_container(tree, resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        place = f" at {error.full_key}" if error.full_key else ""
        raise UserError(f"{key}: cannot read {file}{place}: {cause}. {_INTERPOLATIONS}") from None
    except OSError as error:
        raise UserError(f"{key}: cannot read {file}: {error.strerror or error}") from None
    except (ValueError, AssertionError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{key}: cannot read {file}: {error}") from None
