"""The supported families. Each file here is named by a `model_type` of config.json, and defines its `ARCHITECTURE`."""

import importlib
import pkgutil

from megaflow.models.architecture import Architecture

FAMILIES: dict[str, Architecture] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").ARCHITECTURE
    for module in pkgutil.iter_modules(__path__)
}
