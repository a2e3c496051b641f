"""Find a Hugging Face folder's safetensors files, and list their tensors without reading them."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from megaflow.errors import UserError
from megaflow.models.files.tiles import Tiled

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}


def list_tensors(paths: Iterable[Path]) -> dict[str, Tiled]:
    tensors: dict[str, Tiled] = {}
    for path in paths:
        try:
            # The library checks the file, but would map it, and keep every page that was read.
            with safe_open(path, "pt"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path.name} is missing, cut off or damaged ({error})") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise UserError(f"{name} in {path} is not a tensor of 16-, 32- or 64-bit floats")
            position = start + entry["data_offsets"][0]
            tensors[name] = Tiled.at(path, position, tuple(entry["shape"]), DTYPES[entry["dtype"]])
    return tensors


def weight_files(folder: Path) -> list[Path]:
    """Return the files of a model's weights, unless transformers and SGLang would read different ones."""
    single = folder / SINGLE_FILE
    index = folder / INDEX_FILE
    if index.exists():
        try:
            files = [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{index} is damaged") from None
        rival = index if single.exists() and files != [single] else None
    elif single.exists():
        files = [single]
        rival = min(folder.glob("model-*-of-*.safetensors"), default=None)
    else:
        raise UserError(f"{folder} has no {SINGLE_FILE}; saving the model with transformers writes one")
    if rival:
        raise UserError(
            f"{folder} has two sets of weights, {SINGLE_FILE} and the shards of {rival.name}. transformers would read "
            "the first and SGLang the second; move the older set away, with its index if it has one"
        )
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"{folder} has an adapter ({ADAPTER_CONFIG}), which would not be applied; "
            "merge it with PEFT's merge_and_unload, or move it away"
        )
    return files
