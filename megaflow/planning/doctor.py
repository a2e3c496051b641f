"""Whether this machine is ready for a run."""

import importlib.metadata
import importlib.util
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
from packaging.requirements import Requirement

from megaflow.cluster.host_memory import host_memory
from megaflow.cluster.network import address_on
from megaflow.cluster.toolkit import export_toolkit, require_c_compiler
from megaflow.errors import UserError
from megaflow.tracking.gpus import Survey, survey_gpus

_GIB = 2**30
_OLDEST_DRIVER = 580  # for CUDA 13, which the pinned torch is built with
_HAVE_GROUPED_PRODUCT = (9, 10)  # major compute capabilities: Hopper, and Blackwell for data centres
_INFINIBAND = Path("/sys/class/infiniband")
_IMPORT_DEADLINE_S = 600
_INSTALL_TE = "pip install --no-build-isolation '.[te]' in a clone"


class Finding(NamedTuple):
    state: Literal["ok", "note", "problem"]
    subject: str
    fact: str
    fix: str = ""


def examine(folder: Path) -> Iterator[Finding]:
    """Yield each finding as soon as it is known. `folder` is where runs will be kept."""
    yield from _versions()
    gpus = survey_gpus()
    yield from _gpus(gpus)
    if gpus.cards:
        yield from _nvidia_smi()
        yield from compilers("problem")
    yield _transformer_engine(has_gpus=bool(gpus.cards))
    yield _apex()
    yield _network()
    yield from _locked_memory()
    yield Finding("ok", "host memory", f"{host_memory() / _GIB:.0f} GiB for this process and its children")
    yield _room("shared memory", Path("/dev/shm"), 4, "for Ray and NCCL; in Docker, pass --shm-size=16g or more")
    yield _room("disk", folder, 20, "a checkpoint takes 14 bytes a parameter; set trainer.default_local_dir")


def compilers(if_missing: Literal["note", "problem"]) -> Iterator[Finding]:
    """Compile what a GPU worker compiles when it starts."""
    try:
        yield Finding("ok", "C compiler", f"{require_c_compiler()} builds against Python.h")
    except UserError as error:
        yield Finding(if_missing, "C compiler", str(error))
    try:
        toolkit = export_toolkit()
    except UserError as error:
        yield Finding(if_missing, "CUDA kernel", str(error))
        return
    yield Finding("ok", "CUDA kernel", f"compiled and linked by nvcc {toolkit.version} in {toolkit.home}")
    for reason in toolkit.passed_over:
        yield Finding("note", "CUDA toolkit", f"passed over {reason}")


def _versions() -> Iterator[Finding]:
    requirements = [
        Requirement(line) for line in importlib.metadata.requires("megaflow") or () if "extra ==" not in line
    ]
    right = [f"Python {sys.version.split()[0]}"]
    for wanted in requirements:
        version = _version(wanted.name)
        if version is None or not wanted.specifier.contains(version, prereleases=True):
            fact = f"{version or 'not installed'}, but megaflow needs {wanted.specifier}"
            yield Finding("problem", wanted.name, fact, f"pip install '{wanted}'")
        elif wanted.name in ("torch", "megatron-core", "sglang", "ray", "transformers"):
            right.append(f"{wanted.name} {version}")
    yield Finding("ok", "versions", ", ".join(right))


def _gpus(gpus: Survey) -> Iterator[Finding]:
    if not gpus.cards:
        fix = "runs here use the CPU; for GPUs, run this on a compute node, or install NVIDIA's driver"
        yield Finding("note", "GPUs", f"none (NVML: {gpus.absence})", fix)
        return
    if int(gpus.driver.split(".")[0]) >= _OLDEST_DRIVER:
        yield Finding("ok", "driver", gpus.driver)
    else:
        yield Finding(
            "problem", "driver", f"{gpus.driver} is too old for CUDA 13", f"install {_OLDEST_DRIVER} or later"
        )
    for card in gpus.cards:
        fact = f"{card.name}, {card.used / _GIB:.0f} of {card.total / _GIB:.0f} GiB in use"
        if card.capability < (8, 0):
            yield Finding("problem", f"GPU {card.number}", f"{fact}; it has no bf16", "use Ampere or later")
        elif card.used > card.total / 10:
            yield Finding("note", f"GPU {card.number}", fact, "nvidia-smi shows who holds that memory")
        else:
            yield Finding("ok", f"GPU {card.number}", fact)
    if any(card.capability >= (8, 0) and card.capability[0] != 9 for card in gpus.cards):
        yield Finding(
            "note", "attention", "FlashAttention-4 is used only on Hopper cards; this one trains on PyTorch's"
        )
    if any(card.capability >= (8, 0) and card.capability[0] not in _HAVE_GROUPED_PRODUCT for card in gpus.cards):
        fact = "on this card, PyTorch multiplies one expert at a time and waits for the GPU in each layer"
        yield Finding("note", "MoE models", fact, "Transformer Engine is likely to train them faster")


def _nvidia_smi() -> Iterator[Finding]:
    if not shutil.which("nvidia-smi"):
        fact = "not on PATH, so each SGLang worker takes memory on all of its GPUs to read their size"
        yield Finding("note", "nvidia-smi", fact, "in Docker, set NVIDIA_DRIVER_CAPABILITIES=compute,utility")


def _transformer_engine(has_gpus: bool) -> Finding:
    """Import it, in a process of its own: a build for another torch installs well and then fails to load."""
    subject = "Transformer Engine"
    version = _version("transformer-engine")
    if not version:
        return Finding("ok", subject, "not installed; it is optional", _INSTALL_TE if has_gpus else "")
    command = [sys.executable, "-P", "-c", "import transformer_engine.pytorch"]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_IMPORT_DEADLINE_S)
    except subprocess.TimeoutExpired:
        return Finding("problem", subject, f"{version} did not import in {_IMPORT_DEADLINE_S} s")
    if not done.returncode:
        return Finding("ok", subject, f"{version}, and it imports")
    reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    fix = f"uninstall it, or build it again: {_INSTALL_TE}"
    return Finding("problem" if has_gpus else "note", subject, f"{version} fails to import: {reason}", fix)


def _apex() -> Finding:
    if importlib.util.find_spec("amp_C"):
        return Finding("ok", "apex", f"NVIDIA's, {_version('apex')}")
    spec = importlib.util.find_spec("apex")
    if not spec:
        return Finding("ok", "apex", "not installed; it is optional")
    if any(Path(place, "optimizers").is_dir() for place in spec.submodule_search_locations or ()):
        fix = "build it with --cuda_ext, or pip uninstall apex"
        return Finding("problem", "apex", "NVIDIA's, but without its CUDA extensions", fix)
    return Finding("problem", "apex", "this is PyPI's apex, an unrelated web toolkit", "pip uninstall apex")


def _locked_memory() -> Iterator[Finding]:
    """Check the hard limit on locked memory, for InfiniBand. Workers raise their own limit that far."""
    if not any(_INFINIBAND.glob("*")):
        return
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    if limit == resource.RLIM_INFINITY:
        yield Finding("ok", "locked memory", "unlimited, as InfiniBand needs")
    else:
        fact = f"at most {limit / 2**20:g} MiB, and NCCL over InfiniBand needs it unlimited"
        fix = "in Docker, pass --ulimit memlock=-1; for Slurm, slurmd needs LimitMEMLOCK=infinity"
        yield Finding("note", "locked memory", fact, fix)


def _network() -> Finding:
    known = {}
    for name in psutil.net_if_addrs():
        with suppress(UserError):
            known[name] = address_on(name)
    others = {name: address for name, address in known.items() if name != "lo"}
    listed = ", ".join(f"{name} ({address})" for name, address in (others or known).items())
    if chosen := os.environ.get("MEGAFLOW_INTERFACE"):
        if chosen not in known:
            return Finding(
                "problem", "network", f"MEGAFLOW_INTERFACE={chosen} has no address", f"choose among {listed}"
            )
        return Finding("ok", "network", f"{chosen} ({known[chosen]}), by MEGAFLOW_INTERFACE")
    if len(others) > 1:
        return Finding("note", "network", listed, "for several nodes, name the fast interface in MEGAFLOW_INTERFACE")
    return Finding("ok", "network", listed if others else "loopback only, which is enough for one node")


def _room(subject: str, folder: Path, least_gib: int, fix: str) -> Finding:
    if not os.access(folder, os.W_OK):
        return Finding("problem", subject, f"cannot write to {folder}", fix)
    free = shutil.disk_usage(folder).free / _GIB
    fact = f"{free:.1f} GiB free in {folder}"
    return Finding("ok", subject, fact) if free >= least_gib else Finding("note", subject, fact, fix)


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
