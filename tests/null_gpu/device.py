"""Python's view of the stand-in driver, and of device memory as the host memory that it is."""

import contextlib
import ctypes

import torch

driver = ctypes.PyDLL("libcuda.so.1")
driver.null_gpu_is_capturing.restype = ctypes.c_bool
driver.null_gpu_is_rehearsing.restype = ctypes.c_bool
driver.null_gpu_clear.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
driver.null_gpu_use.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
driver.null_gpu_read.argtypes = driver.null_gpu_use.argtypes
driver.null_gpu_withhold.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
driver.launch.argtypes = (ctypes.c_void_p,)
driver.null_gpu_launch_computed.argtypes = (ctypes.c_void_p,)
HOST = torch.device("cpu")
_MOST_BYTES = 1 << 30  # of one tensor


def current_stream():
    return torch._C._cuda_getCurrentRawStream(-1)


@contextlib.contextmanager
def rehearsing():
    """Within this, the thread's launches are counted but nothing writes to device memory."""
    driver.null_gpu_set_rehearsing(True)
    try:
        yield
    finally:
        driver.null_gpu_set_rehearsing(False)


def host_alias(tensor, most_bytes=_MOST_BYTES, is_only_read=False):
    """Returns a CPU tensor over the memory of a CUDA tensor, for the stream's last launch to compute on."""
    storage = tensor.untyped_storage()
    if tensor.numel() and not storage.nbytes():
        raise RuntimeError("a kernel was given a tensor whose memory has been freed")
    if tensor.nbytes > most_bytes:
        raise MemoryError(f"computing on {tensor.nbytes:,} bytes could fill this machine; use NULL_GPU_MODE=count")
    if tensor.is_contiguous():  # a strided tensor's gaps may be someone else's
        note = driver.null_gpu_read if is_only_read else driver.null_gpu_use
        note(tensor.data_ptr(), tensor.nbytes, current_stream())
    aliased = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), HOST, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return alias.set_(aliased, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_host(value, most_bytes=_MOST_BYTES):
    """Turns an operator's argument into its like for the CPU."""
    if isinstance(value, torch.Tensor):
        return host_alias(value, most_bytes) if value.is_cuda else value
    if isinstance(value, list):
        return [on_host(item, most_bytes) for item in value]
    if isinstance(value, tuple):
        return tuple(on_host(item, most_bytes) for item in value)
    if isinstance(value, torch.device):
        return HOST
    if isinstance(value, torch.Generator):
        return None
    return value
