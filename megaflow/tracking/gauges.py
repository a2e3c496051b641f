"""What a trainer rank reads off its device."""

import time
from functools import cache

import psutil
import torch

from megaflow.tracking.gpus import peak_flops, survey_gpus

_GIB = 2**30


def memory_gauges(device: torch.device) -> dict[str, float]:
    """NVML's figure is the whole card's, with the other roles on it."""
    gauges = {"perf/cpu_memory_used_gb": psutil.virtual_memory().used / _GIB}
    if device.type == "cuda":
        gauges["perf/max_memory_allocated_gb"] = torch.cuda.max_memory_allocated(device) / _GIB
        gauges["perf/max_memory_reserved_gb"] = torch.cuda.max_memory_reserved(device) / _GIB
        uuid = str(torch.cuda.get_device_properties(device).uuid)
        for card in (card for card in survey_gpus().cards if uuid in card.uuid):
            gauges["perf/gpu_memory_used_gb"] = card.used / _GIB
    return gauges


@cache
def peak_rate(device: torch.device) -> float | None:
    """FLOP/s: a known GPU's by its data sheet, and on a CPU the best of a few fp32 products."""
    if device.type == "cuda":
        return peak_flops(torch.cuda.get_device_name(device))
    matrix = torch.ones(768, 768)
    times = []
    for _ in range(4):
        began = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - began)
    return 2 * len(matrix) ** 3 / min(times)
