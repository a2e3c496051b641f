"""How long a save stalls the training, beside the time that writing it takes.

Run `PYTHONPATH=. python benchmarks/save_stall.py`. It uses one rank, on a GPU if there is one, with a random model in
bf16, and needs torch, transformers and megatron-core only.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from gpu_engine import MODELS, save_random_model
from passes import Ours, Work

from megaflow.packing.balance import PackLimits

SAVES = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="of Qwen2.5-1.5B's shape; each adds 0.66 GB")
    parser.add_argument("--folder", type=Path, help="on the file system to measure (default: the temporary one)")
    arguments = parser.parse_args()
    shape = MODELS["dense"] | {"num_hidden_layers": arguments.layers, "vocab_size": 32000}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        save_random_model(Path(folder), shape)
        trainer = Ours(Path(folder), torch.bfloat16, PackLimits(64))
        trainer.backward(Work(1, 4, 1, 4).batch(shape["vocab_size"]))
        trainer.update()
        shares = []
        for _ in range(SAVES):
            target = Path(folder, "checkpoint")
            began = time.perf_counter()
            trainer.engine.begin_save(target)
            stall = time.perf_counter() - began
            trainer.engine.writer.finish()
            write = time.perf_counter() - began - stall
            size = sum(path.stat().st_size for path in target.rglob("*"))
            print(f"{size / 1e9:.2f} GB: stalled for {stall:.2f} s, then written in {write:.2f} s", flush=True)
            shares.append(stall / write)
            shutil.rmtree(target)
    print(f"the median stall is {statistics.median(shares):.2f} of its write, and the longest {max(shares):.2f}")


if __name__ == "__main__":
    main()
