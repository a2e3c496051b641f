"""This machine's GPUs, through NVML, which makes no CUDA context."""

from typing import NamedTuple

import pynvml

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that a card's own contains counts.
_PEAK_TFLOPS = {
    "GB200": 2500, "B200": 2250, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H800": 989, "H20": 148,
    "A100": 312, "A800": 312, "L40S": 362, "L40": 181, "A40": 150,
}  # fmt: skip


class Card(NamedTuple):
    name: str
    uuid: str
    capability: tuple[int, int]
    total: int
    used: int


class Survey(NamedTuple):
    cards: list[Card]
    driver: str = ""
    absence: str = "no devices"


def survey_gpus() -> Survey:
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return Survey([_card(handle) for handle in handles], pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError as error:
        return Survey([], absence=str(error))


def peak_flops(name: str) -> float | None:
    return next((tflops * 1e12 for known, tflops in _PEAK_TFLOPS.items() if known in name), None)


def _card(handle: object) -> Card:
    memory, capability = pynvml.nvmlDeviceGetMemoryInfo(handle), pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Card(
        pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle), capability, memory.total, memory.used
    )
