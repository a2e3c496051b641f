"""A struct's fields without its nulls. Reward workers unpickle it, so this module imports nothing heavy."""

from typing import Any


class SparseDict(dict[str, Any]):
    """A dict that leaves out the names in `nulls`, yet gives None for them when it is indexed."""

    __slots__ = ("nulls",)
    nulls: tuple[str, ...]

    def __missing__(self, name: str) -> None:
        if name not in self.nulls:
            raise KeyError(name)

    def copy(self) -> "SparseDict":
        copied = SparseDict(self)
        copied.nulls = self.nulls
        return copied
