"""The packages that the benchmarks compare megaflow with. Each set goes into a folder of its own, never `.venv`.

`python benchmarks/rivals.py` downloads them all, so that the benchmarks then need no network.
"""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / ".rivals_cache"
LIGER = ("liger-kernel==0.8.7",)
# With those of its dependencies that megaflow's environment lacks. It runs on megaflow's torch, Ray and SGLang.
VERL = (
    "verl==0.9.1",
    *LIGER,
    *("cachetools==8.0.5", "codetiming==1.4.0", "importlib-metadata==10.2.0", "nvtx==0.2.17", "pyvers==0.2.3"),
    *("tensordict==0.10.0", "torchdata==0.11.0", "transferqueue==0.1.11", "zipp==4.1.2"),
)


class NotInstalled(Exception):
    pass


def installed(pins: tuple[str, ...]) -> Path:
    """Return a folder with these packages, without their dependencies. The first call downloads them."""
    digest = hashlib.sha256(" ".join(pins).encode()).hexdigest()[:8]
    folder = CACHE / f"{pins[0].replace('==', '-')}-{digest}"
    CACHE.mkdir(exist_ok=True)
    with (CACHE / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            unfinished = CACHE / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            _install(pins, unfinished)
            unfinished.rename(folder)
    return folder


def _install(pins: tuple[str, ...], folder: Path) -> None:
    uv = shutil.which("uv") or Path(sys.prefix).with_name(".venv-uv") / "bin/uv"
    options = ["--quiet", "--python", sys.executable, "--no-deps", "--compile-bytecode", "--target", folder]
    try:
        subprocess.run([uv, "pip", "install", *options, *pins], check=True)
    except (OSError, subprocess.CalledProcessError):
        raise NotInstalled(
            f"{pins[0]} could not be installed, which needs uv and a network; run benchmarks/rivals.py where those "
            f"are, and copy {CACHE.name} here"
        ) from None


if __name__ == "__main__":
    print(installed(LIGER), installed(VERL), sep="\n")
