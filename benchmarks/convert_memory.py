"""Peak memory and time of `megaflow convert` on a 4 GB model, beside the bare imports and a copy of the files.

python benchmarks/convert_memory.py [FOLDER]   # needs 9 GB there; the default is the system's temporary folder
"""

import hashlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

LIMIT_BYTES = 1.5e9
IMPORTS = "import megaflow.offline.convert.conversion; from transformers import AutoConfig, modeling_rope_utils"


def make_model(folder: Path) -> None:
    """Qwen3-1.7B's shape, untied, with random bits for weights."""
    import torch
    from transformers import Qwen3Config

    from megaflow.models.spec import ModelSpec
    from megaflow.weights.export import write_shards

    config = Qwen3Config(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8
    )
    config.save_pretrained(folder)
    spec = ModelSpec.of(config)
    outline = {w.name: torch.empty(spec.shape(w.kind), dtype=torch.bfloat16, device="meta") for w in spec.weights()}

    def random_bits(name: str) -> torch.Tensor:
        return torch.empty(outline[name].nbytes // 8, dtype=torch.int64).random_().view(torch.bfloat16)

    write_shards(folder, outline, ((name, None, random_bits(name)) for name in outline))
    sizes = [tensor.nbytes for tensor in outline.values()]
    print(f"{sum(sizes) / 1e9:.2f} GB of weights; the largest tensor has {max(sizes) / 1e9:.2f} GB", flush=True)


def measure(*command: str | Path) -> tuple[float, int]:
    """Seconds and peak resident bytes. A child starts with its parent's peak, so this process imports no torch."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def digest(folder: Path) -> bytes:
    with (folder / "model.safetensors").open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else None) as scratch:
        model, copy, checkpoint, back = (Path(scratch, name) for name in ("model", "copy", "checkpoint", "back"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(make_model, model).result()
        original = digest(model)
        seconds, bare = measure(sys.executable, "-c", IMPORTS)
        print(f"bare imports: {seconds:.1f} s, {bare / 1e9:.2f} GB")
        seconds, _ = measure("sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync "$1"/*', model, copy)
        print(f"cp and sync: {seconds:.1f} s")
        shutil.rmtree(copy)
        peaks = []
        for source, target, to in (model, checkpoint, "megatron"), (checkpoint, back, "hf"):
            seconds, peak = measure(sys.executable, "-m", "megaflow", "convert", source, target, "--to", to)
            print(f"--to {to}: {seconds:.1f} s, {(peak - bare) / 1e9:.2f} GB above the bare imports")
            peaks.append(peak - bare)
            shutil.rmtree(source)
        if digest(back) != original:
            sys.exit("the model did not come back bit for bit")
        if max(peaks) >= LIMIT_BYTES:
            sys.exit(f"over the limit of {LIMIT_BYTES / 1e9} GB")


if __name__ == "__main__":
    main()
