"""RL post-training of language models on Ray, Megatron-Core and SGLang. `docs/python.md` describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from megaflow.errors import RunError, UserError

if TYPE_CHECKING:
    from megaflow.api import train
    from megaflow.run.cluster import Cluster

__all__ = ["Cluster", "RunError", "UserError", "train"]

# These import torch and Ray, which `megaflow --help` and the reward workers should not wait for.
_MODULE_OF = {"train": "megaflow.api", "Cluster": "megaflow.run.cluster"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'megaflow' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
