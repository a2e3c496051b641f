"""What SGLang's processes need on a GPU."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from megaflow.sampling.settings import EngineSettings


def prefill_sizes(offered: list[int], settings: EngineSettings) -> list[int]:
    """Return those of SGLang's sizes, in tokens, that are worth their time at start-up. A pass is padded to the next.

    No pass is larger than all of a replica's requests. Where they come as a step's batch, few passes are prefills, so
    powers of two are enough: SGLang pads a pass to at most twice its size.
    """
    most_tokens = settings.requests_at_once * settings.max_length
    sizes = [size for size in offered if size <= most_tokens] or offered[:1]
    if settings.samples_undisturbed:
        return [size for size in sizes if size.bit_count() == 1 or size == sizes[-1]]
    return sizes


def capture_fewer_graphs(settings: EngineSettings) -> None:
    """Call this before the engine starts. SGLang's sizes follow the card, and a user's own list is left as it is."""
    from sglang.srt.arg_groups import cuda_graph_hook

    offer = cuda_graph_hook.generate_prefill_cuda_graph_batch_sizes
    cuda_graph_hook.generate_prefill_cuda_graph_batch_sizes = lambda most: prefill_sizes(offer(most), settings)


def prepare_import() -> None:
    """Call before SGLang's import, in each of its processes."""
    # SGLang imports Megatron if it finds it, and Megatron imports kernels that make demands of the host.
    sys.modules.setdefault("megatron", None)  # type: ignore[arg-type]
    # In deterministic mode, DeepGEMM would silently run nvcc for each new shape of a product.
    os.environ.setdefault("SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM", "0")


def prepare_cuda(releases_memory: bool) -> None:
    """Set the environment that the schedulers inherit."""
    # It compiles kernels on first use, with the `ninja` that is installed beside this Python.
    _prepend("PATH", Path(sys.executable).parent)
    if releases_memory:
        # The library that it preloads for that links to the CUDA runtime, and rejects expandable segments.
        _prepend("LD_LIBRARY_PATH", Path(sysconfig.get_path("purelib"), "nvidia/cu13/lib"))
        for name in {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & set(os.environ):
            os.environ[name] = os.environ[name].replace("expandable_segments:True", "expandable_segments:False")


def wait_before_unmapping() -> None:
    """Make a scheduler wait for the device before it releases memory.

    SGLang unmaps first and waits last. Unlike a free, an unmapping does not wait for the kernels that use the memory,
    and on a card that another process keeps busy they may not have run yet.
    """
    from torch_memory_saver import torch_memory_saver

    pause = torch_memory_saver.pause

    def wait_and_pause(tag: str) -> None:
        torch.cuda.synchronize()
        pause(tag=tag)

    torch_memory_saver.pause = wait_and_pause


@cache  # the replacement lasts only as long as the library object
def keep_head_batch_invariant() -> torch.library.Library:
    """Replace the one product that SGLang's deterministic mode misses.

    While decoding, the fp32 head writes into a buffer. That form would go to cuBLAS, whose sums depend on the batch.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl("aten::mm.dtype_out", _batch_invariant_product, "CUDA")
    return library


def _batch_invariant_product(left: Tensor, right: Tensor, out_dtype: torch.dtype, *, out: Tensor) -> Tensor:
    from sglang.srt.batch_invariant_ops import matmul_persistent

    return out.copy_(matmul_persistent(left, right, out_dtype=out_dtype))


def _prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
