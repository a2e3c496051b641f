"""Find the compilers, the CUDA toolkit and the cache folder that kernels need. Compilers are tested by compiling."""

import ctypes
import hashlib
import importlib.metadata
import os
import re
import shutil
import stat
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from megaflow.errors import UserError

_DEADLINE_S = 300
_INSTALL = "install GCC 10 or later (Debian and Ubuntu: apt install g++)"
_USUAL_HOME = Path("/usr/local/cuda")
# It asks of a toolkit what those two libraries do.
_KERNEL = """
#include <cuda/std/cstdint>
#include <curand.h>
#if __CUDACC_VER_MAJOR__ != 13
#error nvcc is not of CUDA 13, which torch is built with
#elif CUDART_VERSION / 10 != 1300 + __CUDACC_VER_MINOR__
#error nvcc and the headers are of different releases
#endif
__global__ void probe(cuda::std::int32_t* values) { values[threadIdx.x] += 1; }
"""

# Not TMPDIR, which in a worker is Ray's folder and ends with the run.
_LOCAL_FOLDERS = Path("/var/tmp"), Path("/tmp")
# SGLang's import sets only some of these, and trainers do not import it. FlashInfer and DeepGEMM follow SGLang.
_CACHES = {
    "SGLANG_JIT_CACHE_DIR": "jit",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUTE_DSL_CACHE_DIR": "cute",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attention",
    "CUDA_CACHE_PATH": "nv",  # the driver's own, for code that a library ships as PTX
}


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


class Toolkit(NamedTuple):
    home: Path
    version: str
    passed_over: list[str]  # why each toolkit before it was not taken


def export_toolkit() -> Toolkit:
    """Set `CUDA_HOME` to the first toolkit that builds a kernel. SGLang reads it when it is imported."""
    linker = require_cxx_compiler()
    failures: list[str] = []
    for home in _candidates():
        try:
            version = _build_kernel(home, linker)
        except CompileError as error:
            failures.append(f"{home}: {error}")
            continue
        os.environ["CUDA_HOME"] = str(home)
        return Toolkit(home, version, failures)
    raise UserError(
        f"SGLang compiles kernels, and no CUDA toolkit here can build one ({'; '.join(failures)}); "
        "install megaflow's requirements again, or set CUDA_HOME to a CUDA 13 toolkit"
    )


def _candidates() -> Iterator[Path]:
    chosen = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if chosen:
        yield Path(chosen).absolute()
    with suppress(importlib.metadata.PackageNotFoundError):
        yield _packaged_toolkit()
    nvcc = shutil.which("nvcc")
    if nvcc:
        with suppress(CompileError):
            yield from _home_of(nvcc)
    yield _USUAL_HOME


def _packaged_toolkit() -> Path:
    """Give NVIDIA's wheels a toolkit's layout, in a folder of links. They lack `lib64` and the names for linking."""
    wheels = Path(str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")))
    links = {name: wheels / name for name in ("bin", "include", "lib", "nvvm")}
    for library in sorted((wheels / "lib").glob("lib*")):
        links[f"lib64/{library.name}"] = library
        links[f"lib64/{re.sub(r'[.0-9]+$', '', library.name)}"] = library
    driver = _driver_library()
    if driver:
        links["lib64/stubs/libcuda.so"] = driver
    # A name stands for its links, so workers can make them at the same time, and none ever has to change.
    home = kernel_cache() / f"cuda-{hashlib.blake2b(repr(links).encode(), digest_size=6).hexdigest()}"
    try:
        (home / "lib64/stubs").mkdir(parents=True, exist_ok=True)
        for name, target in links.items():
            with suppress(FileExistsError):
                (home / name).symlink_to(target)
    except OSError as error:
        raise UserError(f"cannot write to {home} ({error.strerror}); name another folder in SGLANG_CACHE_DIR") from None
    return home


def _home_of(nvcc: str) -> Iterator[Path]:
    """Ask nvcc itself, since the one on PATH may be a wrapper or a link."""
    steps = run_compiler([Path(nvcc).resolve(), "--dryrun", "-c", "probe.cu"])
    for top in re.findall(r"^#\$ TOP=(.+)$", steps, re.MULTILINE):
        yield Path(top).resolve()


def _driver_library() -> Path | None:
    """Ask the loader, since containers put the driver anywhere, and often without the name `libcuda.so`."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    loaded = (Path(mapping.path) for mapping in psutil.Process().memory_maps())
    return next((path for path in loaded if path.name.startswith("libcuda.so")), None)


def _build_kernel(home: Path, linker: str) -> str:
    """Compile and link as SGLang and FlashInfer do, and return nvcc's version."""
    nvcc = home / "bin/nvcc"
    libraries = [f"-L{home}/lib64", f"-L{home}/lib64/stubs", "-lcudart"]
    if _driver_library():
        libraries.append("-lcuda")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text(_KERNEL)
        compiled = source.with_suffix(".o")
        run_compiler([nvcc, "-std=c++20", "-arch=sm_90", "-Xcompiler", "-fPIC", "-c", source, "-o", compiled])
        run_compiler([linker, "-shared", compiled, *libraries, "-o", source.with_suffix(".so")])
    return "".join(re.findall(r", V([\d.]+)", run_compiler([nvcc, "--version"])))


def kernel_cache() -> Path:
    """Return `SGLANG_CACHE_DIR`, or else a private folder on the node's own disk.

    The libraries' default is the home folder. That is often on a network file system, where their locks can hang.
    """
    chosen = os.environ.get("SGLANG_CACHE_DIR")
    if chosen:
        folder = Path(chosen).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot make SGLANG_CACHE_DIR={chosen}: {error.strerror}") from None
        return folder
    candidates = [parent / f"megaflow-kernels-{os.getuid()}" for parent in _LOCAL_FOLDERS]
    for folder in candidates:
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            if _is_safe_for_code(folder):
                return folder
    raise UserError(
        f"compiled kernels need a folder that is yours alone and not mounted noexec, and neither "
        f"{' nor '.join(map(str, candidates))} is; name one on a local disk in SGLANG_CACHE_DIR"
    )


def export_kernel_cache() -> None:
    """Point the compilers' caches there, except those that the user has placed."""
    folder = kernel_cache()
    os.environ["SGLANG_CACHE_DIR"] = str(folder)
    for variable, name in _CACHES.items():
        os.environ.setdefault(variable, str(folder / name))
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")  # or each process would time a kernel's variants again
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")


def _is_safe_for_code(folder: Path) -> bool:
    """Say whether a folder is private and allows execution. On a shared node, anyone could have made it."""
    status = folder.lstat()
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022
    return is_private and not os.statvfs(folder).f_flag & os.ST_NOEXEC
