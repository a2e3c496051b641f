"""Python imports this in every process under `launch/null-gpu.sh`. It loads the folder above as `null_gpu`."""

import importlib
import importlib.util
import os
import sys

_folder = os.path.dirname(os.path.dirname(__file__))
_spec = importlib.util.spec_from_file_location("null_gpu", os.path.join(_folder, "__init__.py"))
sys.modules["null_gpu"] = importlib.util.module_from_spec(_spec)
if "NULL_GPU_MODE" in os.environ:
    importlib.import_module("null_gpu.hooks").install()
if "EXECUTED_LINES" in os.environ:
    importlib.import_module("null_gpu.executed_lines").record(os.environ["EXECUTED_LINES"])
