"""SGLang's own class for a family, with what megaflow adds to it. Only the family in use is imported."""

import importlib
from functools import cache

import torch

from megaflow.engines.sglang.arguments import architecture_name
from megaflow.engines.sglang.cpu.hooks import prepare_model
from megaflow.engines.sglang.models.adapters import ADAPTERS, AnyFamily
from megaflow.imports import import_without_gc
from megaflow.models.families import FAMILIES


@cache
def prepare_family(family: str) -> None:
    """Register a family's class. Call it before the engine starts, and again in each scheduler that is spawned."""
    from sglang.srt.models.registry import ModelRegistry

    architecture = FAMILIES[family]
    module, _, name = architecture.sglang_class.partition(":")
    import_without_gc(f"sglang.srt.models.{module}")
    base = getattr(importlib.import_module(f"sglang.srt.models.{module}"), name)
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cpu":
        prepare_model(module)
    adapted = type(name, (ADAPTERS.get(module, AnyFamily), base), {})
    ModelRegistry.models[architecture_name(architecture, device_type)] = adapted
