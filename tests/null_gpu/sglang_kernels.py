"""SGLang's and FlashInfer's own kernels do nothing here. These let the loop around them run all the same."""

import warnings

import torch

from .device import driver

_libraries = []  # a library's kernels last as long as it does


class _Unbuilt:
    """Takes the place of a module that nvcc would spend minutes on. Each of its functions is one launch."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        driver.launch()


def skip_sglang_builds(loader):
    loader.load_jit = lambda *args, **kwargs: _Unbuilt()


def skip_flashinfer_builds(core):
    for spec in vars(core).values():
        if isinstance(spec, type) and "build_and_load" in vars(spec):
            spec.build_and_load = lambda *args, **kwargs: _Unbuilt()


def zero_new_tensors(model_runner):
    """An output that no kernel writes would hold stale bytes, which as an index or a logit stop the scheduler."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that kernels are overridden
        for operator in torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default:
            library.impl(operator, _zeroing(operator), "CUDA", with_keyset=True, allow_override=True)


def _zeroing(operator):
    allocate = torch.library.get_kernel(operator, "CUDA")

    def kernel(keys, *args, **kwargs):
        tensor = allocate.call_boxed(keys, *args, **kwargs)
        driver.null_gpu_clear(tensor.data_ptr(), tensor.untyped_storage().nbytes())
        return tensor

    return kernel
