"""List a Hugging Face folder's tensors without reading them. Those in block FP8 or MXFP4 show as plain ones."""

import json
import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megaflow.errors import UserError
from megaflow.models.files.tiles import Shape, Tiled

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
_FP8_SCALES = "_scale_inv"
_MX_VALUES = "_blocks"
_MX_SCALES = "_scales"
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a value's low three bits; the fourth is its sign
_MX_EXPONENT_BIAS = 127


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


def dequantized(stored: dict[str, Tiled], quantization: dict[str, Any] | None, dtype: torch.dtype) -> dict[str, Tiled]:
    """Return the tensors, with each quantised one and its scales replaced by one tensor of `dtype`."""
    quantization = quantization or {}
    method = quantization.get("quant_method")
    tensors = dict(stored)
    for name, tensor in stored.items():
        if method == "fp8" and tensor.dtype == torch.float8_e4m3fn:
            block = quantization["weight_block_size"]
            blocks = tuple(math.ceil(size / side) for size, side in zip(tensor.shape[-2:], block, strict=False))
            scales = _take_scales(tensors, name + _FP8_SCALES, tensor.shape[:-2] + blocks)
            tensors[name] = Tiled.computed(tensor, tensor.shape, partial(_fp8_rows, tensor, scales, block), dtype)
        elif method == "mxfp4" and name.endswith(_MX_VALUES):
            plain_name = name.removesuffix(_MX_VALUES)
            scales = _take_scales(tensors, plain_name + _MX_SCALES, tensor.shape[:-1])
            experts, outputs, blocks_a_row, pairs = tensors.pop(name).shape
            shape = experts, outputs, blocks_a_row * pairs * 2
            plain = Tiled.computed(tensor, shape, partial(_mx_rows, tensor, scales), dtype)
            # Unquantised, these experts are stored with their inputs first.
            tensors[plain_name] = plain.with_axes(0, 2, 1)
    for name, tensor in tensors.items():
        if tensor.dtype.itemsize == 1:
            raise UserError(
                f"{name} is not a tensor of 16-, 32- or 64-bit floats, and config.json has no quantization_config "
                "that says how to read it"
            )
    return tensors


def _take_scales(tensors: dict[str, Tiled], name: str, shape: Shape) -> Tiled:
    if name not in tensors:
        raise UserError(f"the tensor {name} is missing, without which its weight cannot be dequantised")
    if tensors[name].shape != shape:
        raise UserError(f"the tensor {name} has the shape {tensors[name].shape}, but config.json implies {shape}")
    return tensors.pop(name)


def _fp8_rows(values: Tiled, scales: Tiled, block: list[int], first: int, count: int) -> Tensor:
    """The last block along each axis may be a part of one."""
    weights = values.narrow(0, first, count).read().float()
    if weights.ndim == 2:
        rows = torch.arange(first, first + count)
        factors = scales.read()
    else:  # a stack of experts
        rows = torch.arange(weights.shape[-2])
        factors = scales.narrow(0, first, count).read()
    columns = torch.arange(weights.shape[-1])
    return weights * factors.float().index_select(-2, rows // block[0]).index_select(-1, columns // block[1])


def _mx_rows(values: Tiled, scales: Tiled, first: int, count: int) -> Tensor:
    """A byte holds two values, the earlier in its low half. A block of them shares a power of two."""
    pairs = values.narrow(0, first, count).read()
    exponents = scales.narrow(0, first, count).read().int() - _MX_EXPONENT_BIAS
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()
    return torch.ldexp(torch.cat([magnitudes, -magnitudes])[codes], exponents[..., None])
