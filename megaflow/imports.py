"""Large imports, made quicker."""

import gc
import importlib
import sys


def import_for_good(*modules: str) -> None:
    """These make up to a million objects that stay. Searching them for garbage again and again would take seconds."""
    if missing := [module for module in modules if module not in sys.modules]:
        gc.disable()
        try:
            for module in missing:
                importlib.import_module(module)
        finally:
            gc.freeze()
            gc.enable()
