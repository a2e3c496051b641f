"""What the console says of the compiles in workers' logs, and the hooks that write them."""

import ast
import importlib.machinery
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from megaflow.internals.compilers import COMPILER_ENTRIES
from megaflow.tracking.compiling import CompileNews, note_on_kernels


def append(log, text):
    with log.open("a") as file:
        file.write(text)


def begun(kernel, thread=7):
    return f"[megaflow, thread {thread}] compiling the Triton kernel {kernel}\n"


def done(seconds, thread=7):
    return f"[megaflow, thread {thread}] done in {seconds} s\n"


@pytest.mark.quick
def test_a_long_compile_is_named_as_it_begins_while_it_lasts_and_at_its_end(tmp_path):
    log = tmp_path / "log"
    log.write_text(begun("of_an_earlier_run"))
    news = CompileNews()
    news.follow("actor worker 0", log)
    assert not list(news.lines(0))
    append(log, "a progress bar\r" + begun("scan")[:-3])
    assert not list(news.lines(1))
    append(log, begun("scan")[-3:])
    said = [line for now in range(2, 20) for line in news.lines(now)]
    append(log, done(18.0))
    said += [line for now in range(20, 100) for line in news.lines(now)]
    assert said == [
        "actor worker 0 is compiling the Triton kernel scan",
        "actor worker 0 is compiling the Triton kernel scan, for 15.0 s now",
        "actor worker 0 compiled 1 kernel(s) in 18.0 s; compiling the Triton kernel scan took longest, 18.0 s",
    ]


@pytest.mark.quick
def test_many_ranks_and_many_small_kernels_make_few_lines(tmp_path):
    logs = [tmp_path / str(rank) for rank in range(64)]
    news = CompileNews()
    for rank, log in enumerate(logs):
        news.follow(f"worker {rank}", log)
    said = []
    for now in range(30):
        for log in logs:
            append(log, done(0.9) + begun(f"k{now}"))
        said += news.lines(now)
    said += news.lines(30, is_last=True)
    assert len(said) == 3
    assert said[1].endswith("k15; 63 more worker(s) are compiling; 15 kernel(s) done in 15.0 s")
    assert said[2].startswith("worker 0, worker 1, worker 2 and 61 more compiled 29 kernel(s) in 30.0 s")


@pytest.mark.quick
def test_a_note_on_kernels_is_said_once_for_all_workers(tmp_path, capfd):
    note_on_kernels("this card has another kernel")
    line = capfd.readouterr().err
    news = CompileNews()
    said = []
    for rank in range(3):
        news.follow(f"worker {rank}", tmp_path / str(rank))
        append(tmp_path / str(rank), line)
        said += news.lines(rank)
    assert said == ["this card has another kernel"] and not news.is_in_a_spell


@pytest.mark.quick
def test_a_replaced_worker_is_no_longer_said_to_compile(tmp_path):
    news = CompileNews()
    news.follow("rollout worker 0", tmp_path / "log")
    append(tmp_path / "log", begun("scan"))
    assert list(news.lines(0))
    news.follow("rollout worker 0", tmp_path / "log")
    assert not [line for now in range(1, 60) for line in news.lines(now)]


@pytest.mark.quick
@pytest.mark.parametrize("entry", COMPILER_ENTRIES, ids=lambda entry: entry.function)
def test_the_installed_compilers_have_the_functions_that_are_hooked(entry):
    """The source is read, since the imports take long."""
    package, *parts = entry.module.split(".")
    folder = importlib.machinery.PathFinder.find_spec(package).submodule_search_locations[0]
    scope = ast.parse(Path(folder, *parts).with_suffix(".py").read_text())
    for name in entry.function.split("."):
        imported = [alias for node in scope.body if isinstance(node, ast.ImportFrom) for alias in node.names]
        scope = next(node for node in [*scope.body, *imported] if getattr(node, "name", None) == name)


COMPILE_A_GRAPH = """
from megaflow.cluster.toolkit import export_kernel_cache
from megaflow.tracking.compiling import announce_compiling

export_kernel_cache()
announce_compiling()

import torch

assert torch.compile(lambda values: 2 * values + 1)(torch.ones(3)).tolist() == [3, 3, 3]
"""


@pytest.mark.slow
def test_inductor_is_announced_until_its_result_is_cached(tmp_path):
    environment = os.environ | {"SGLANG_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "graphs")}
    for is_cold in True, False:
        run = subprocess.run([sys.executable, "-c", COMPILE_A_GRAPH], env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        assert ("compiling a graph for torch.compile" in run.stderr) == is_cold


BUILD_WITH_OTHER_COMPILERS = """
import os

from megaflow.cluster.toolkit import export_kernel_cache, kernel_cache
from megaflow.cluster.toolkit import export_toolkit
from megaflow.engines.sglang.cuda import prepare_cuda
from megaflow.tracking.compiling import announce_compiling

export_kernel_cache()
export_toolkit()
prepare_cuda(releases_memory=False)
announce_compiling()
os.environ["CUTE_DSL_ARCH"] = "sm_90a"

import torch
from cutlass import cute
from flashinfer.jit import core
from sglang.kernels.jit.utils.arch import override_jit_cuda_arch
from sglang.kernels.ops.layernorm.norm import _jit_qknorm_module

with override_jit_cuda_arch(9, 0):
    _jit_qknorm_module(128, torch.bfloat16)

folder = kernel_cache() / "sampling"  # its real modules take minutes, so ninja gets a small job
folder.mkdir(exist_ok=True)
(folder / "build.ninja").write_text("rule touch\\n  command = touch $out\\nbuild sampling.so: touch\\n")
core.run_ninja(folder, folder / "build.ninja", False)


@cute.jit
def nothing():
    pass


cute.compile(nothing)
"""


@pytest.mark.slow
def test_nvcc_builds_are_announced_until_they_are_cached(tmp_path):
    """The CuTe DSL keeps nothing between processes, so it is announced each time."""
    (tmp_path / "build.py").write_text(BUILD_WITH_OTHER_COMPILERS)
    environment = os.environ | {"SGLANG_CACHE_DIR": str(tmp_path), "SGLANG_JIT_CACHE_DIR": str(tmp_path / "jit")}
    built = [r"SGLang's \w*qknorm\w* with nvcc", "FlashInfer's sampling with nvcc"]
    for expected in [*built, "the CuTe kernel nothing"], ["the CuTe kernel nothing"]:
        run = subprocess.run([sys.executable, tmp_path / "build.py"], env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        announced = re.findall(r"\] compiling (.*)", run.stderr)
        assert re.fullmatch("\n".join(expected), "\n".join(announced)), run.stderr
