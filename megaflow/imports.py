"""Large imports, made quicker."""

import gc
import importlib
import sys


def import_without_gc(*modules: str) -> None:
    """Import modules with the garbage collector off, and keep their million objects out of its later searches."""
    if missing := [module for module in modules if module not in sys.modules]:
        gc.disable()
        try:
            for module in missing:
                importlib.import_module(module)
        finally:
            gc.freeze()
            gc.enable()
