"""The functions in which other libraries compile kernels. None has a public hook for the start of a compile."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class CompilerEntry(NamedTuple):
    """A function that runs when a kernel is needed.

    `describe` takes that function's arguments. It returns what is being compiled, or None if the result may yet come
    from a cache. A compile lasts until the outermost of these functions returns.
    """

    module: str
    function: str  # a method is named with its class
    describe: Callable[..., str | None]


def _not_known_yet(*arguments: Any, **options: Any) -> None:
    return None


def _triton_kernel(source: Any, *arguments: Any, **options: Any) -> str:
    return f"the Triton kernel {source.name}"


def _triton_candidates(tuner: Any, /, *arguments: Any, **options: Any) -> str:
    return f"and tuning the Triton kernel {tuner.base_fn.__name__}"


def _sglang_module(*, spec: Any, **options: Any) -> str:
    return f"SGLang's {spec.module_name} with nvcc"


def _flashinfer_module(folder: Path, build_file: Path, *arguments: Any, **options: Any) -> str | None:
    """FlashInfer runs ninja in every process, and only ninja knows whether the last build is still good."""
    dry_run = subprocess.run(["ninja", "-n", "-f", build_file.resolve()], cwd=folder, capture_output=True)
    if b"no work to do" in dry_run.stdout:
        return None
    return f"FlashInfer's {folder.name} with nvcc"


def _tilelang_kernel(kernel: Any, function: Any, *arguments: Any, **options: Any) -> str:
    return f"the TileLang kernel {function.attrs['global_symbol']}"


def _cute_kernel(compiler: Any, function: Any, /, *arguments: Any, **options: Any) -> str:
    return f"the CuTe kernel {getattr(function, '__name__', type(function).__name__)}"


def _inductor_graph(*arguments: Any, **options: Any) -> str:
    return "a graph for torch.compile"


COMPILER_ENTRIES = (
    CompilerEntry("triton.runtime.jit", "JITFunction._do_compile", _not_known_yet),
    CompilerEntry("triton.compiler.compiler", "ASTSource.make_ir", _triton_kernel),
    CompilerEntry("triton.runtime.autotuner", "Autotuner.check_disk_cache", _not_known_yet),
    CompilerEntry("triton.runtime.autotuner", "Autotuner._bench", _triton_candidates),
    CompilerEntry("sglang.kernels.jit.utils.compile.ninja", "build", _sglang_module),
    CompilerEntry("flashinfer.jit.core", "run_ninja", _flashinfer_module),
    CompilerEntry("tilelang.jit.kernel", "JITKernel._compile_and_create_adapter", _tilelang_kernel),
    CompilerEntry("cutlass.base_dsl.compiler", "CompileCallable._compile", _cute_kernel),
    CompilerEntry("torch._inductor.compile_fx", "fx_codegen_and_compile", _inductor_graph),
)
