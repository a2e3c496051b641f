"""Keep the first GPU busy until standard input closes. A missing wait in another process shows only on a busy card."""

import select
import sys

import torch


def main() -> None:
    is_small = "--small" in sys.argv
    width = 64 if is_small else 8192
    rest_s = 0.1 if is_small else 0  # on the null GPU it would take a core from the run
    matrix = torch.randn(width, width, device="cuda", dtype=torch.bfloat16)
    print("busy", flush=True)
    while not select.select([sys.stdin], [], [], rest_s)[0]:
        for _ in range(32):
            torch.mm(matrix, matrix)
        torch.cuda.synchronize()


if __name__ == "__main__":
    main()
