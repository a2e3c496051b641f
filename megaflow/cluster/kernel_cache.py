"""Where a node keeps compiled kernels from one run to the next.

The libraries' default is the home folder. That is often on a network file system, where their locks can hang.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from megaflow.errors import UserError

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


def kernel_cache() -> Path:
    """Return `SGLANG_CACHE_DIR`, or else a private folder on the node's own disk."""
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
    """Workers run what is in it, and on a shared node anyone could have made a folder of that name."""
    status = folder.lstat()
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022
    return is_private and not os.statvfs(folder).f_flag & os.ST_NOEXEC
