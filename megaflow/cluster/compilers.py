"""The compilers that kernels need at run time. Each is judged by compiling with it."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from megaflow.errors import UserError

_DEADLINE_S = 300
_INSTALL = "install GCC 10 or later (Debian and Ubuntu: apt install g++)"


class CompileError(Exception):
    """A compiler did not run or refused. The message is its first complaint."""


def run_compiler(command: Sequence[str | Path]) -> str:
    """Return all that it printed."""
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", timeout=_DEADLINE_S
        )
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise CompileError(f"{command[0]} did not finish in {_DEADLINE_S} s") from None
    if done.returncode:
        lines = done.stdout.strip().splitlines() or [f"{command[0]} exited with status {done.returncode}"]
        complaints = (line for line in lines if "error" in line or "cannot find" in line)
        raise CompileError(next(complaints, lines[-1]).strip())
    return done.stdout


def require_c_compiler() -> str:
    """Return the C compiler that Triton builds its launchers with, once it has built against `Python.h`."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        raise UserError(f"Triton needs a C compiler, and there is none on PATH; {_INSTALL}, or set CC")
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (headers / "Python.h").exists():
        raise UserError(
            f"kernels are compiled against Python's headers, and {headers} has no Python.h; "
            "install them (Debian and Ubuntu: apt install python3.12-dev)"
        )
    try:
        _build_library([compiler, f"-I{headers}"], "probe.c", "#include <Python.h>\n")
    except CompileError as error:
        raise UserError(f"Triton needs a C compiler, and {compiler} fails ({error}); {_INSTALL}, or set CC") from None
    return compiler


def require_cxx_compiler() -> str:
    """Return the C++ compiler that SGLang and FlashInfer compile and link with."""
    compiler = os.environ.get("CXX", "c++")
    try:
        _build_library([compiler, "-std=c++20"], "probe.cpp", "#include <concepts>\n")
    except CompileError as error:
        raise UserError(
            f"SGLang needs a C++20 compiler, and {compiler} fails ({error}); {_INSTALL}, or set CXX"
        ) from None
    return compiler


def _build_library(command: list[str], name: str, code: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, name)
        source.write_text(code)
        run_compiler([*command, source, "-shared", "-fPIC", "-o", source.with_suffix(".so")])
