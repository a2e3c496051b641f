"""Compilers and the kernel cache, with the real nvcc and GCC. None of this needs a GPU."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest.mock import patch

import pytest

from megaflow.cluster import toolkit
from megaflow.cluster.toolkit import require_c_compiler
from megaflow.errors import UserError


@pytest.fixture(autouse=True)
def bare_host(tmp_path, monkeypatch):
    """A host with GCC and no toolkit of its own. Returns the only folder on its PATH."""
    programs = tmp_path / "programs"
    programs.mkdir()
    for name in "gcc", "g++", "c++", "as", "ld", "sh":
        (programs / name).symlink_to(shutil.which(name))
    monkeypatch.setattr(toolkit, "_USUAL_HOME", tmp_path / "absent")
    kept = {name: value for name, value in os.environ.items() if not name.endswith(("_CACHE_DIR", "CC", "CXX"))}
    with patch.dict(os.environ, kept, clear=True, PATH=str(programs), SGLANG_CACHE_DIR=str(tmp_path / "cache")):
        os.environ.pop("CUDA_HOME", None)
        os.environ.pop("CUDA_PATH", None)
        yield programs


@pytest.fixture
def without_packaged_toolkit(monkeypatch):
    """Returns what it would have been, to stand for a toolkit of the host's."""
    home = toolkit._packaged_toolkit()

    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "distribution", absent)
    return home


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_a_host_needs_no_toolkit(tmp_path):
    found = toolkit.export_toolkit()
    assert (found.version, found.passed_over) == ("13.0.88", [])
    assert os.environ["CUDA_HOME"] == str(found.home)
    assert found.home.parent == tmp_path / "cache"
    assert (found.home / "bin/nvcc").resolve().is_relative_to(Path(sys.prefix).resolve())


def test_a_toolkit_that_cannot_link_is_passed_over(tmp_path):
    wheels = toolkit._packaged_toolkit()
    write_script(tmp_path / "wrapper/bin/nvcc", f'exec {wheels}/bin/nvcc "$@"')
    os.environ["CUDA_HOME"] = str(tmp_path / "wrapper")
    found = toolkit.export_toolkit()
    assert os.environ["CUDA_HOME"] == str(wheels)
    assert len(found.passed_over) == 1
    assert "cannot find -lcudart" in found.passed_over[0]


def test_the_users_own_toolkit_comes_first(tmp_path):
    (tmp_path / "own").symlink_to(toolkit._packaged_toolkit())
    os.environ["CUDA_PATH"] = str(tmp_path / "own")
    assert toolkit.export_toolkit().home == tmp_path / "own"


def test_a_wrapper_on_the_path_leads_to_its_toolkit(tmp_path, bare_host, without_packaged_toolkit):
    home = tmp_path / "cuda-13"
    shutil.copytree(without_packaged_toolkit, home, symlinks=True, ignore=shutil.ignore_patterns("bin"))
    shutil.copytree(without_packaged_toolkit / "bin", home / "bin")
    write_script(bare_host / "nvcc", f'exec {home}/bin/nvcc "$@"')
    assert toolkit.export_toolkit().home == home


def test_without_any_toolkit_each_attempt_is_named(tmp_path, without_packaged_toolkit):
    (tmp_path / "empty/bin").mkdir(parents=True)
    (tmp_path / "empty/bin/nvcc").touch()
    os.environ["CUDA_HOME"] = str(tmp_path / "empty")
    with pytest.raises(UserError, match=r"empty/bin/nvcc: Permission denied; .*absent/bin/nvcc: No such .*CUDA_HOME"):
        toolkit.export_toolkit()


def test_a_missing_compiler_is_named_with_its_package(bare_host):
    assert require_c_compiler() == str(bare_host / "gcc")
    for name in "gcc", "c++":
        (bare_host / name).unlink()
    with pytest.raises(UserError, match=r"^SGLang needs a C\+\+20 compiler, .*apt install g\+\+"):
        toolkit.export_toolkit()
    with pytest.raises(UserError, match=r"^Triton needs a C compiler, and there is none .*apt install g\+\+"):
        require_c_compiler()
    os.environ["CC"] = "no-such-compiler"
    with pytest.raises(UserError, match="cannot run no-such-compiler"):
        require_c_compiler()


def test_missing_python_headers_are_named_with_their_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda *arguments: str(tmp_path))
    with pytest.raises(UserError, match=r"has no Python\.h; .*python3\.12-dev"):
        require_c_compiler()


def test_kernels_are_kept_in_a_private_folder_on_the_local_disk(tmp_path, monkeypatch):
    name = f"megaflow-kernels-{os.getuid()}"
    for parent in "open", "linked", "good":
        (tmp_path / parent).mkdir()
    (tmp_path / "open" / name).mkdir()
    (tmp_path / "open" / name).chmod(0o777)
    (tmp_path / "linked" / name).symlink_to(tmp_path)
    del os.environ["SGLANG_CACHE_DIR"]

    monkeypatch.setattr(toolkit, "_LOCAL_FOLDERS", [tmp_path / "open", tmp_path / "linked", tmp_path / "absent"])
    with pytest.raises(UserError, match="name one on a local disk in SGLANG_CACHE_DIR"):
        toolkit.export_kernel_cache()

    toolkit._LOCAL_FOLDERS.append(tmp_path / "good")
    os.environ["TRITON_CACHE_DIR"] = "/chosen"
    toolkit.export_kernel_cache()
    assert os.environ["SGLANG_CACHE_DIR"] == str(tmp_path / "good" / name)
    assert os.environ["SGLANG_JIT_CACHE_DIR"] == str(tmp_path / "good" / name / "jit")
    assert os.environ["TRITON_CACHE_DIR"] == "/chosen"


_BUILD_REAL_KERNELS = """
import os
from megaflow.cluster.toolkit import export_kernel_cache
from megaflow.cluster.toolkit import export_toolkit
from megaflow.engines.sglang.cuda import prepare_cuda

export_kernel_cache()
export_toolkit()
prepare_cuda(releases_memory=False)
os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"

import torch
from sglang.kernels.jit.utils.arch import override_jit_cuda_arch
from sglang.kernels.ops.layernorm.norm import _jit_qknorm_module
from flashinfer.jit.sampling import gen_sampling_module

with override_jit_cuda_arch(9, 0):
    assert _jit_qknorm_module(128, torch.bfloat16).qknorm
gen_sampling_module().build()
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_packaged_toolkit_builds_sglangs_and_flashinfers_kernels(tmp_path):
    # FlashInfer links to the driver, though this module calls none of it.
    (tmp_path / "empty.c").touch()
    subprocess.run(["gcc", "-shared", "empty.c", "-o", "libcuda.so.1"], cwd=tmp_path, check=True)
    (tmp_path / "libcuda.so.1").rename(tmp_path / "libcuda.so.580")
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.580")
    os.environ["LD_LIBRARY_PATH"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", _BUILD_REAL_KERNELS], check=True)

    cache = tmp_path / "cache"
    (sglangs,) = cache.glob("jit/**/*qknorm*.so")
    (flashinfers,) = cache.glob(".cache/flashinfer/**/sampling.so")
    assert b"sm_90" in sglangs.read_bytes()
    assert b".nv_fatbin" in flashinfers.read_bytes()  # it is compressed, so the target is read from the build's file
    build = flashinfers.with_name("build.ninja").read_text()
    assert "code=sm_90a" in build
    assert f"cuda_home = {cache}/cuda-" in build
