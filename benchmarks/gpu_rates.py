"""What a GPU gives for a layer's matrix products, and for copies to and from pinned memory."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

PRODUCTS = [(16384, 4096, 24576), (16384, 12288, 4096), (16384, 2048, 12288)]
COPIED_BYTES = 2**31


def seconds(work: Callable[[], object], repeats: int) -> float:
    """Return the mean time of a call, after one of warm-up."""
    work()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny tensors, to try the script itself")
    divisor = 256 if parser.parse_args().small else 1
    if not torch.cuda.is_available():
        parser.error("there is no GPU here")
    for shape in PRODUCTS:
        rows, inner, columns = (size // divisor for size in shape)
        inputs = torch.randn(rows, inner, device="cuda", dtype=torch.bfloat16)
        weight = torch.randn(columns, inner, device="cuda", dtype=torch.bfloat16)
        rate = 2 * rows * inner * columns / seconds(partial(torch.mm, inputs, weight.T), 100)
        print(f"A product of {rows} x {inner} x {columns} in bf16: {rate / 1e12:.0f} TFLOP/s")
    on_card = torch.empty(COPIED_BYTES // divisor, dtype=torch.uint8, device="cuda")
    on_host = torch.empty(len(on_card), dtype=torch.uint8, pin_memory=True)
    for name, target, source in ("to", on_host, on_card), ("from", on_card, on_host):
        print(f"A copy {name} the host: {len(on_card) / seconds(partial(target.copy_, source), 3) / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
