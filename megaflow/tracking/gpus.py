"""This machine's GPUs, through NVML, which makes no CUDA context."""

import os
import re
from typing import NamedTuple

import pynvml

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that is whole words of a card's own counts.
_PEAK_TFLOPS = {
    "GB200": 2500, "B200": 2250, "GH200": 989, "H200 NVL": 835, "H200": 989, "H20": 148,
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H800 PCIe": 756, "H800": 989,
    "A100": 312, "A800": 312, "L40S": 362, "L40": 181, "A40": 150,
}  # fmt: skip


class Card(NamedTuple):
    name: str
    uuid: str
    capability: tuple[int, int]
    total: int
    used: int
    number: int = 0  # NVML's index, which nvidia-smi shows


class Survey(NamedTuple):
    cards: list[Card]
    driver: str = ""
    absence: str = "no devices"


def survey_gpus() -> Survey:
    """Read the cards that `CUDA_VISIBLE_DEVICES` leaves, in its order. NVML itself ignores that variable."""
    try:
        pynvml.nvmlInit()
        cards = [_card(number) for number in range(pynvml.nvmlDeviceGetCount())]
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        return Survey([], absence=str(error))
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not cards or names is None or names.startswith("MIG-"):  # a slice's name does not say which card it is of
        return Survey(cards, driver)
    return Survey(_named(cards, names), driver, f"CUDA_VISIBLE_DEVICES={names} hides all {len(cards)}")


def name_gpus_by_index() -> None:
    """Rewrite the UUIDs in `CUDA_VISIBLE_DEVICES` as indices of the same cards, in the same order."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if not all(name.startswith("GPU-") for name in names):
        return
    cards = survey_gpus().cards
    if len(cards) == len(names):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(str(card.number) for card in cards)
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as NVML counts


def peak_flops(name: str) -> float | None:
    """Return None for an unknown card, and for a MIG slice of a known one."""
    matches = (tflops * 1e12 for known, tflops in _PEAK_TFLOPS.items() if re.search(rf"\b{known}\b", name))
    return None if "MIG" in name else next(matches, None)


def _named(cards: list[Card], names: str) -> list[Card]:
    """Find the cards that a list names.

    As CUDA does, take an index or the start of a UUID, and stop at the first name that is not one card's.
    """
    named = []
    for name in map(str.strip, names.split(",")):
        matches = [card for card in cards if name == str(card.number) or (name and card.uuid.startswith(name))]
        if len(matches) != 1:
            break
        named += matches
    return named


def _card(number: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(number)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return Card(
        name=pynvml.nvmlDeviceGetName(handle),
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle),
        total=memory.total,
        used=memory.used,
        number=number,
    )
