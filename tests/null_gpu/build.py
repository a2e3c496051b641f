"""Builds the stand-in libraries for this interpreter's CUDA wheels, once, and prints the folder that holds them."""

import fcntl
import hashlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "libraries"
CACHE = SOURCES.parents[2] / ".null_gpu_cache"
DRIVER = "libcuda.so.1"
# The driver comes first, since the others link to it.
LIBRARIES = {
    DRIVER: ["devices.c", "memory.c", "activity.c", "streams.c", "sharing.c", "driver.c"],
    "libcudart.so.13": ["runtime.c"],
    "libcublas.so.13": ["cublas.c"],
    "libcublasLt.so.13": ["cublas_lt.c"],
    "libnccl.so.2": ["nccl.c", "mesh.c", "reduction.c"],
    "libnvidia-ml.so.1": ["nvml.c"],
}


def site_packages():
    torch = importlib.util.find_spec("torch")
    site = torch and Path(torch.origin).parents[1]
    if not site or not (site / "nvidia/cu13/include/cuda.h").exists():
        sys.exit(f"The null GPU needs a PyTorch for CUDA 13 with NVIDIA's wheels, and {sys.executable} has none.")
    return site


def cache_key(site):
    digest = hashlib.sha256(f"{site} {CACHE}".encode())
    for source in [Path(__file__), *sorted(SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    for wheel in sorted([*site.glob("nvidia_*.dist-info"), *site.glob("torch-*.dist-info")]):
        digest.update(wheel.name.encode())
    return digest.hexdigest()[:16]


def exported_names(library, site):
    """Lists the functions that the real library has. No wheel holds the driver or NVML, so their users tell."""
    if library == DRIVER:
        return set(re.findall(r"\bcu[A-Z]\w+", (site / "nvidia/cu13/include/cuda.h").read_text()))
    if library == "libnvidia-ml.so.1":
        users = [site / "pynvml.py", site / "torch/lib/libc10_cuda.so", site / "torch/cuda/__init__.py"]
        text = b"".join(user.read_bytes() for user in users if user.exists())
        return {name.decode() for name in re.findall(rb"\bnvml[A-Z]\w+", text)}
    real = next(site.glob(f"nvidia/*/lib/{library}"))
    table = subprocess.run(["nm", "-D", "--defined-only", real], check=True, capture_output=True, text=True).stdout
    return set(re.findall(r" [TW] (\w+)", table)) - {"_init", "_fini"}


def build(library, site, folder):
    stem = library.partition(".")[0]
    # Every function that the sources do not define succeeds and does nothing.
    succeed = "succeed_in_" + stem.replace("-", "_")
    aliases = [
        f'long {name}(void) __attribute__((weak, alias("{succeed}")));' for name in exported_names(library, site)
    ]
    rest = folder / f"{stem}.c"
    rest.write_text("\n".join([f"long {succeed}(void) {{ return 0; }}", *sorted(aliases), ""]))

    # Triton's wheel has the compiler's own headers, which NVIDIA's runtime wheel leaves out.
    headers = ["nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include"]
    command = ["gcc", "-shared", "-fPIC", "-O2", "-Wall", "-D_GNU_SOURCE", f"-Wl,-soname,{library}"]
    command += [f"-isystem{site / header}" for header in headers]
    # nccl.h includes these without using them, and they need headers that PyTorch does not install.
    command += [f"-D__CUDA_{unused}_H__" for unused in ("FP16", "BF16", "FP8")]
    command += ["-o", folder / library, rest, *(SOURCES / source for source in LIBRARIES[library])]
    if library.endswith(".13"):  # callers ask for these symbols by a version that is named after the library
        command.append("-Wl,--default-symver")
    command += ["-ldl", "-pthread"] if library == DRIVER else [folder / DRIVER, "-Wl,-rpath,$ORIGIN"]
    subprocess.run(command, check=True)
    link = folder / f"{stem}.so"
    link.unlink(missing_ok=True)
    link.symlink_to(library)


def main():
    site = site_packages()
    folder = CACHE / cache_key(site)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            for library in LIBRARIES:
                build(library, site, folder)
            (folder / "built").touch()
    print(folder)


if __name__ == "__main__":
    main()
