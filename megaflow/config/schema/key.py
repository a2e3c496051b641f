"""How a section declares a key."""

import copy
from dataclasses import field
from typing import Any


def key(default: Any, doc: str, **rules: Any) -> Any:
    """Declare a key.

    Its values are limited by the rules `least`, `most`, `above`, `below` and `among`, of whose choices `several`
    may be given with commas. `unset` says in words what None stands for.
    """
    metadata = rules | {"doc": doc}
    if isinstance(default, dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def count(default: int | None, doc: str, **rules: Any) -> Any:
    return key(default, doc, least=1, **rules)
