"""SGLang's and FlashInfer's own kernels are never built here. Plain equivalents compute in their place."""

import functools
import inspect
import math
import warnings

import torch

from . import graphs, sglang_equivalents
from .counters import is_counting
from .device import current_stream, driver, on_host, rehearsing

_libraries = []  # a library's kernels last as long as it does
_is_making_a_graph = False


def is_warming_up():
    """Says whether this is one of the passes before a capture, whose results nobody reads."""
    return _is_making_a_graph and not driver.null_gpu_is_capturing()


def notice_warm_ups(backends):
    backend = getattr(backends, "BreakableCudaGraphBackend", None) or backends.FullCudaGraphBackend
    capture_one = backend.capture_one

    def making_a_graph(*args, **kwargs):
        global _is_making_a_graph
        _is_making_a_graph = True
        try:
            return capture_one(*args, **kwargs)
        finally:
            _is_making_a_graph = False

    backend.capture_one = making_a_graph


def launch(equivalent, *args, **kwargs):
    """Counts a launch, and computes it if there is an equivalent."""
    if equivalent is None or is_counting() or is_warming_up():
        driver.launch(current_stream())
        return
    driver.null_gpu_launch_computed(current_stream())
    # The cache is most of a card, and a kernel touches only a few of its rows.
    host_kwargs = {name: on_host(value, math.inf) for name, value in kwargs.items()}
    graphs.run_or_record(equivalent, *on_host(args, math.inf), **host_kwargs)


class _Unbuilt:
    """Takes the place of a module that nvcc would spend minutes on. Each of its functions is one launch."""

    def __init__(self, equivalents):
        self._equivalents = equivalents

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return functools.partial(launch, self._equivalents.get(name))


def skip_sglang_builds(loader):
    loader.load_jit = lambda *marks, **sources: _Unbuilt(sglang_equivalents.of_sglang_module(*marks))


def skip_flashinfer_builds(core):
    for spec in vars(core).values():
        if isinstance(spec, type) and "build_and_load" in vars(spec):
            spec.build_and_load = lambda *args, **kwargs: _Unbuilt(sglang_equivalents.OF_FLASHINFER)


def compute_experts(kernels):
    signature = inspect.signature(kernels.invoke_fused_moe_kernel)

    def invoke(*args, **kwargs):
        launch(sglang_equivalents.product_of_experts, **signature.bind(*args, **kwargs).arguments)

    kernels.invoke_fused_moe_kernel = invoke


def compute_attention(flash_attn):
    _compute_operator(torch.ops.sgl_kernel.fwd.default, sglang_equivalents.attention)


def compute_sum_of_experts(moe):
    _compute_operator(torch.ops.sgl_kernel.moe_sum_reduce.default, sglang_equivalents.sum_of_experts)


def _compute_operator(operator, equivalent):
    """The real operator checks its arguments and allocates its outputs, which the equivalent gets before the rest."""
    real = torch.library.get_kernel(operator, "CUDA")
    names = [argument.name for argument in operator._schema.arguments]

    def kernel(keys, *args, **kwargs):
        with rehearsing():
            outputs = real.call_boxed(keys, *args, **kwargs)
        launch(equivalent, outputs, **dict(zip(names, args, strict=False)), **kwargs)
        return outputs

    _override("sgl_kernel", operator, kernel)


def _override(namespace, operator, kernel):
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that kernels are overridden
        library.impl(operator, kernel, "CUDA", with_keyset=True, allow_override=True)


def zero_new_tensors(model_runner):
    """An output that no kernel writes would hold stale bytes, which as an index or a logit stop the scheduler."""
    for operator in torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default:
        _override("aten", operator, _zeroing(operator))


def _zeroing(operator):
    allocate = torch.library.get_kernel(operator, "CUDA")

    def kernel(keys, *args, **kwargs):
        tensor = allocate.call_boxed(keys, *args, **kwargs)
        graphs.run_or_record(driver.null_gpu_clear, tensor.data_ptr(), tensor.untyped_storage().nbytes())
        return tensor

    return kernel
