"""Puts each stand-in in place as soon as the library that it is for has been imported."""

import importlib
import importlib.machinery
import sys

from .counters import is_counting

_RUNNER = "sglang.srt.model_executor"
# For each module, the function of this package that gets it.
ALWAYS = {
    f"{_RUNNER}.runner_backend_utils.breakable_cuda_graph.breakable_cuda_graph": "graphs.answer_capture_queries",
    "sglang.kernels.jit.utils.compile.loader": "sglang_kernels.skip_sglang_builds",
    "flashinfer.jit.core": "sglang_kernels.skip_flashinfer_builds",
    "flash_attn.cute.interface": "flash_attention_kernels.install",
    "liger_kernel.backends.dispatch": "liger_kernels.take_triton",
    "liger_kernel.ops.fused_linear_scaled_cross_entropy": "liger_kernels.take_plain_head",
    "transformer_engine.common": "transformer_engine_kernels.replace_extension",
}
WHEN_COMPUTING = {
    "torch": "aten.install_with_cuda",
    "triton.runtime.autotuner": "triton_kernels.skip_tuning",
    "triton.runtime.jit": "triton_kernels.install",
    f"{_RUNNER}.model_runner": "sglang_kernels.zero_new_tensors",
    f"{_RUNNER}.runner_backend.breakable_cuda_graph_backend": "sglang_kernels.notice_warm_ups",
    f"{_RUNNER}.runner_backend.full_cuda_graph_backend": "sglang_kernels.notice_warm_ups",
    "sglang.kernels.ops.moe.fused_moe_triton_kernels": "sglang_kernels.compute_experts",
    "sgl_kernel.flash_attn": "sglang_kernels.compute_attention",
    "sgl_kernel.moe": "sglang_kernels.compute_sum_of_experts",
}


def install():
    sys.meta_path.insert(0, AfterImport(ALWAYS if is_counting() else ALWAYS | WHEN_COMPUTING))


class AfterImport:
    """Finds modules as Python would, and calls a function with each once it has run."""

    def __init__(self, functions):
        self._functions = functions

    def find_spec(self, name, path, target=None):
        if name not in self._functions:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module):
            execute(module)
            file, function = self._functions[name].split(".")
            getattr(importlib.import_module(f"{__package__}.{file}"), function)(module)

        spec.loader.exec_module = execute_and_call
        return spec
