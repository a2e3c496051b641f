"""What SGLang's schedulers need in their environment on a GPU."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def require_toolkit() -> None:
    """Before SGLang's import, which already looks for it."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    if not shutil.which("nvcc") and not Path(toolkit, "bin/nvcc").exists():
        raise RuntimeError("SGLang needs the CUDA 13 toolkit: put its nvcc on PATH, or set CUDA_HOME")


def prepare_cuda(releases_memory: bool) -> None:
    # It compiles kernels on first use, with the `ninja` that is installed beside this Python.
    _prepend("PATH", Path(sys.executable).parent)
    if releases_memory:
        # The library that it preloads for that links to the CUDA runtime, and rejects expandable segments.
        _prepend("LD_LIBRARY_PATH", Path(sysconfig.get_path("purelib"), "nvidia/cu13/lib"))
        for name in {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & set(os.environ):
            os.environ[name] = os.environ[name].replace("expandable_segments:True", "expandable_segments:False")


def _prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
