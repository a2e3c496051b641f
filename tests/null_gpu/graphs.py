"""CUDA graphs. A capture records what its kernels compute, and a replay computes that again.

As on a GPU, a graph holds addresses and numbers. It runs none of the Python that launched the kernels.
"""

import ctypes
import functools

import torch

from .device import driver

_nccl = ctypes.CDLL("libnccl.so.2")
_recorded = []  # of the capture that is going on


def run_or_record(work, *args, **kwargs):
    """Calls `work` now, or during a capture at each replay. Its tensors have to be aliases on the host."""
    if driver.null_gpu_is_capturing():
        _recorded.append(functools.partial(work, *args, **kwargs))
    else:
        work(*args, **kwargs)


def install():
    graph_class = torch.cuda.CUDAGraph
    capture_end = graph_class.capture_end
    replay = graph_class.replay

    def end_recording(graph):
        graph.recorded = _recorded.copy()
        _recorded.clear()
        capture_end(graph)

    def replay_recorded(graph):
        replay(graph)
        with torch.inference_mode():
            for work in graph.recorded:
                work()

    graph_class.capture_end = end_recording
    graph_class.replay = replay_recorded
    _nccl.null_gpu_on_captured_group(_record_collectives)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _record_collectives(group):
    run_or_record(_replay_collectives, ctypes.c_void_p(group))


def _replay_collectives(group):
    if _nccl.null_gpu_replay_group(group):
        raise RuntimeError("a collective in a graph has failed")


def answer_capture_queries(breakable_graphs):
    """cuda-python has a CUDA runtime of its own, which needs a real driver. SGLang asks it about its side streams."""
    runtime = breakable_graphs.rt
    status = runtime.cudaStreamCaptureStatus

    def capture_info(stream):
        if driver.null_gpu_is_capturing():
            return runtime.cudaError_t.cudaSuccess, status.cudaStreamCaptureStatusActive, 0
        return runtime.cudaError_t.cudaSuccess, status.cudaStreamCaptureStatusNone, 0

    runtime.cudaStreamGetCaptureInfo = capture_info
