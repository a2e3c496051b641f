"""Write a Hugging Face model folder, one shard at a time."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from megaflow.weights.hub import INDEX_FILE, SINGLE_FILE, Model

_COMPANIONS = ("*token*", "vocab.*", "merges.txt", "chat_template.*", "generation_config.json")


def write_model(
    target: Path, source: Model, dtype: torch.dtype, shards: Iterable[dict[str, Tensor]], count: int
) -> None:
    """`shards` yields `count` times. Config and tokenizer come from `source`. `target` appears whole or not at all."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        _write_shards(partial, shards, count)
        write_companions(partial, source, dtype)
        for path in partial.glob("*.safetensors"):  # safetensors makes them private, whatever the umask
            shutil.copymode(partial / "config.json", path)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_companions(folder: Path, source: Model, dtype: torch.dtype) -> None:
    """All of a model folder but its weights: config, tokenizer, chat template and generation config."""
    folder.mkdir(exist_ok=True)
    _write_config(folder, source, dtype)
    for path in {path for pattern in _COMPANIONS for path in source.folder.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)


def _write_shards(folder: Path, shards: Iterable[dict[str, Tensor]], count: int) -> None:
    file_of_tensor: dict[str, str] = {}
    size = 0
    for number, tensors in enumerate(shards, 1):
        name = SINGLE_FILE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
        save_file(tensors, folder / name, metadata={"format": "pt"})
        file_of_tensor |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if count > 1:
        index = {"metadata": {"total_size": size}, "weight_map": file_of_tensor}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


def _write_config(folder: Path, source: Model, dtype: torch.dtype) -> None:
    """In the spellings of transformers 4 and 5 both: an older reader would silently take a RoPE base of 10,000."""
    from transformers import AutoConfig

    loaded = AutoConfig.from_pretrained(source.folder)
    config = json.loads(loaded.to_json_string())
    scaling = dict(config["rope_parameters"])
    config["rope_theta"] = scaling.pop("rope_theta")
    config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
    if source.spec.head == "value":  # transformers' sequence classifiers have just this head, named `score`
        config["architectures"] = [f"{type(loaded).__name__.removesuffix('Config')}ForSequenceClassification"]
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
