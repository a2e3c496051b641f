"""Peak memory of the training pass on a CPU, beside transformers with full logits.

Run `.venv/bin/python benchmarks/training_memory.py`.

SmolLM2-135M's shape cut to 4 layers, in fp32, with 8 responses to one prompt. Each figure is from a process of its own:
the most resident memory in the pass, above what weights and gradients already take.
"""

import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
import transformers
from passes import Ours, Transformers, Work

from megaflow.engines.cores import use_cores
from megaflow.packing.balance import PackLimits

UNLIMITED = 1 << 20


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak(folder: Path, side: str, work: Work) -> float:
    if side == "transformers":
        trainer = Transformers(folder, torch.float32, UNLIMITED, full_logits=True)
    else:
        trainer = Ours(folder, torch.float32, PackLimits(UNLIMITED, share_prompts=side == "megaflow"))
    trainer.backward(Work(1, 4, 2, 4).batch(100))
    if side != "transformers":
        use_cores(torch.get_num_threads())  # the allocator's settings in a real run, from here on
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    trainer.backward(work.batch(49152))
    return (resident("VmHWM") - before) / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=4)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)

        def measure(side: str, scale: int = 1) -> float:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                gigabytes = process.submit(peak, Path(folder), side, Work(1, 2048 * scale, 8, 64 * scale)).result()
            print(f"{side}, {2048 * scale} + {64 * scale} tokens x 8: {gigabytes:.2f} GB", flush=True)
            return gigabytes

        theirs, unshared, ours, *_ = [measure("transformers"), measure("unshared")] + [
            measure("megaflow", n) for n in (1, 2, 3)
        ]
    print(f"{ours / theirs:.2f} of transformers' memory, and {unshared / theirs:.2f} without sharing the prompt")


if __name__ == "__main__":
    main()
