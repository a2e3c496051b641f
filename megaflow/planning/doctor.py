"""Whether this machine is ready for a run."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
from packaging.requirements import Requirement

from megaflow.cluster.network import address_on
from megaflow.errors import UserError
from megaflow.tracking.gpus import Survey, survey_gpus

_GIB = 2**30
_OLDEST_DRIVER = 580  # for CUDA 13, which the pinned torch is built with


class Finding(NamedTuple):
    state: Literal["ok", "note", "problem"]
    subject: str
    fact: str
    fix: str = ""


def examine(folder: Path) -> list[Finding]:
    """`folder` is where runs will be kept."""
    gpus = survey_gpus()
    findings = [*_versions(), *_gpus(gpus), *_kernels(bool(gpus.cards)), _network()]
    findings.append(
        _room("shared memory", Path("/dev/shm"), 4, "for Ray and NCCL; in Docker, pass --shm-size=16g or more")
    )
    return [
        *findings,
        _room("disk", folder, 20, "a checkpoint takes 14 bytes a parameter; set trainer.default_local_dir"),
    ]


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
    for index, card in enumerate(gpus.cards):
        fact = f"{card.name}, {card.used / _GIB:.0f} of {card.total / _GIB:.0f} GiB in use"
        if card.capability < (8, 0):
            yield Finding("problem", f"GPU {index}", f"{fact}; it has no bf16", "use Ampere or later")
        elif card.used > card.total / 10:
            yield Finding("note", f"GPU {index}", fact, "nvidia-smi shows who holds that memory")
        else:
            yield Finding("ok", f"GPU {index}", fact)


def _kernels(has_gpus: bool) -> Iterator[Finding]:
    absent: Literal["ok", "note"] = "note" if has_gpus else "ok"
    if has_gpus and not (
        shutil.which("nvcc") or Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc").exists()
    ):
        yield Finding(
            "problem", "nvcc", "not found, and SGLang compiles kernels", "install the CUDA 13 toolkit, or set CUDA_HOME"
        )
    if version := _version("transformer-engine"):
        yield Finding("ok", "Transformer Engine", version)
    else:
        yield Finding(
            absent, "Transformer Engine", "not installed; it is optional", "pip install '.[te]' in a clone" * has_gpus
        )
    if importlib.util.find_spec("amp_C"):
        yield Finding("ok", "apex", f"NVIDIA's, {_version('apex')}")
    elif not (spec := importlib.util.find_spec("apex")):
        yield Finding("ok", "apex", "not installed; it is optional")
    elif any(Path(place, "optimizers").is_dir() for place in spec.submodule_search_locations or ()):
        yield Finding(
            "problem",
            "apex",
            "NVIDIA's, but without its CUDA extensions",
            "build it with --cuda_ext, or pip uninstall apex",
        )
    else:
        yield Finding("problem", "apex", "this is PyPI's apex, an unrelated web toolkit", "pip uninstall apex")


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
