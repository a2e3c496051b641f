"""How a section declares a key."""

import copy
from dataclasses import field
from typing import Any


def key(default: Any, doc: str, **rules: Any) -> Any:
    """`rules` are `least`, `most`, `above`, `below` and `among`, and `unset`: in words, what None stands for."""
    metadata = rules | {"doc": doc}
    if isinstance(default, dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def count(default: int | None, doc: str, **rules: Any) -> Any:
    return key(default, doc, least=1, **rules)
