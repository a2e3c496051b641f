"""Read a reward on the driver, from a file or from a function that a program passes, and check it."""

import hashlib
import inspect
import io
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ray import cloudpickle

from megaflow.config.schema import Config
from megaflow.config.schema.reward import GIVEN_FUNCTION
from megaflow.config.secrets import learn_constants
from megaflow.errors import UserError
from megaflow.rewards.function import RewardFunction
from megaflow.user_code import UserFile


class GivenFunction(UserFile):
    """It travels to the workers as a pickle, with the variables that it uses. The pickle is never written to disk."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise UserError(f"reward should be a function, not {function!r:.60}")
        self.name = getattr(function, "__name__", "reward").strip("<>")
        self.path = Path(GIVEN_FUNCTION)
        self._pickle, self._checksum = _pickled(function)
        self._search_path = [str(Path(folder).absolute()) for folder in sys.path]
        self._text = ""
        with suppress(OSError, TypeError):  # not everything that can be called has a source
            self._text = inspect.getsource(function)
        if module := inspect.getmodule(function):
            learn_constants(module)

    def record(self) -> bytes:
        """Return its source and a checksum of all that it takes along, by which a later start sees a change."""
        return f"{self._text}\n# With the variables that it uses, its checksum was {self._checksum}\n".encode()

    def load(self, given: Mapping[str, Any] | None = None) -> ModuleType:
        sys.path += [folder for folder in self._search_path if folder not in sys.path]  # for what it imports
        module = ModuleType("megaflow_reward")
        setattr(module, self.name, cloudpickle.loads(self._pickle))
        return module

    def pack_neighbours(self) -> None:
        """Do nothing: the function has no folder."""

    def unpack_neighbours(self, folder: Path) -> None:
        """Do nothing: the function has no folder."""


class _Fingerprint(cloudpickle.CloudPickler):
    """Pickles without what differs between two processes: the order of sets, the ids of classes, and files' names."""

    def __init__(self, file: io.BytesIO, own_module: ModuleType | None) -> None:
        super().__init__(file)
        self._own_modules = "__main__", getattr(own_module, "__name__", None)
        self._classes: set[type] = set()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if not isinstance(value, type) or value.__module__ not in self._own_modules:
            return None
        if value in self._classes:
            return value.__qualname__
        self._classes.add(value)
        members = {name: member for name, member in vars(value).items() if not name.startswith("_abc_")}
        return value.__qualname__, value.__bases__, members


def _pickled(function: Callable[..., Any]) -> tuple[bytes, str]:
    """Return a function's pickle, and a checksum that is the same in every process.

    The program's own code is pickled by value. A worker that imported it would run the file as it is by then.
    """
    module = inspect.getmodule(getattr(function, "func", function))  # of a `partial` too
    file = getattr(module, "__file__", None)
    is_own = file is not None and not file.startswith((sys.prefix, sys.base_prefix))
    if is_own:
        cloudpickle.register_pickle_by_value(module)
    try:
        fingerprint = io.BytesIO()
        _Fingerprint(fingerprint, module).dump(function)
        return cloudpickle.dumps(function), hashlib.sha256(fingerprint.getvalue()).hexdigest()
    except Exception as error:  # an object may raise anything while it is pickled
        raise UserError(
            f"the reward function cannot be sent to its workers: {error}. "
            "Make objects such as clients and locks inside the function"
        ) from None
    finally:
        if is_own:
            cloudpickle.unregister_pickle_by_value(module)


def load_reward(config: Config, section: str = "reward", source: UserFile | None = None) -> RewardFunction:
    """Return the reward that a section of the config describes, ready to travel to the workers."""
    reward = RewardFunction(config, section, source)
    function = reward.load()
    reward.is_async = reward.source is not None and inspect.iscoroutinefunction(function)
    if reward.manager_source:
        from megaflow.rewards.manager import find_manager  # it imports torch, which a plain function does not need

        find_manager(reward, function, tokenizer=None)
    for file in filter(None, (reward.source, reward.manager_source)):
        file.pack_neighbours()
    return reward
