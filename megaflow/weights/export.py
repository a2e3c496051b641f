"""Write a Hugging Face model folder, one shard or one tensor at a time."""

import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from megaflow.models.hub import INDEX_FILE, SINGLE_FILE, Model
from megaflow.models.tokenizer import correct_tokenizer_class, has_code

SHARD_BYTES = 5 * 10**9
SAFETENSORS_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_COMPANIONS = ("*token*", "vocab.*", "merges.txt", "chat_template.*", "generation_config.json")
_TOKENIZER_CODE = ("*.py", "*.tiktoken")
_NAMED_TEMPLATES = "additional_chat_templates"
# A background save may overlap an export, and transformers' first import fails if two threads make it at once.
_USING_TRANSFORMERS = threading.Lock()


def write_model(
    target: Path, source: Model, dtype: torch.dtype, shards: Iterable[dict[str, Tensor]], count: int
) -> None:
    """`shards` yields `count` times. Config and tokenizer come from `source`. `target` appears whole or not at all."""
    with staged(target) as partial:
        try:
            _write_shards(partial, shards, count)
            write_companions(partial, source, dtype)
        except OSError as error:  # that of a failed write names no file
            raise OSError(error.errno, error.strerror or str(error), error.filename or str(partial)) from error


@contextmanager
def staged(target: Path, replace: bool = False) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `target` only if the block succeeds."""
    partial, old = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "replaced"))
    _remove(partial)
    partial.mkdir(parents=True)
    try:
        yield partial
        if replace and target.exists():
            _remove(old)
            try:
                target.rename(old)
                partial.rename(target)
            finally:
                if target.exists():
                    _remove(old)
                else:
                    old.rename(target)
        else:
            partial.rename(target)
    finally:
        _remove(partial)


def stream_weights(folder: Path, outline: dict[str, Tensor], read: Callable[[str], Tensor]) -> None:
    """Hold one tensor at a time, where safetensors needs a whole shard. `outline` has each as a meta tensor."""
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in outline.items():
        if tensor.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    file_of_tensor: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        _stream_shard(folder / _shard_name(number, len(shards)), shard, read)
        file_of_tensor |= dict.fromkeys(shard, _shard_name(number, len(shards)))
    if len(shards) > 1:
        _write_index(folder, file_of_tensor, sum(tensor.nbytes for tensor in outline.values()))


def write_companions(folder: Path, source: Model, dtype: torch.dtype, head_bias: bool = False) -> None:
    """Write all of a model folder but its weights: config, tokenizer, chat template and generation config."""
    folder.mkdir(exist_ok=True)
    patterns = _COMPANIONS + _TOKENIZER_CODE if has_code(source.folder) else _COMPANIONS
    for path in {path for pattern in patterns for path in source.folder.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
    with _USING_TRANSFORMERS:
        _write_config(folder, source, dtype, head_bias)
        correct_tokenizer_class(folder)
    if source.chat_template:
        _write_chat_template(folder, source.chat_template)
    elif (source.folder / _NAMED_TEMPLATES).is_dir():
        shutil.copytree(source.folder / _NAMED_TEMPLATES, folder / _NAMED_TEMPLATES, dirs_exist_ok=True)
    if source.turn_ends:
        _write_turn_ends(folder, source.turn_ends)


def _write_chat_template(folder: Path, template: str) -> None:
    """Write a template in place of the model's own, in each place where some reader looks for one."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for path in folder / "tokenizer_config.json", folder / "chat_template.json":
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        if "chat_template" in settings:
            _write_json(path, settings | {"chat_template": template})


def _write_turn_ends(folder: Path, turn_ends: tuple[int, ...]) -> None:
    """Add the tokens that end a turn to those at which generation stops."""
    path = folder / "generation_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    declared = settings.get("eos_token_id")
    ends = [token for token in (declared if isinstance(declared, list) else [declared]) if token is not None]
    added = [token for token in turn_ends if token not in ends]
    if added:
        settings.pop("_from_model_config", None)  # or transformers may take config.json's end token instead
        _write_json(path, settings | {"eos_token_id": ends + added})


def _write_json(path: Path, settings: dict[str, object]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _write_shards(folder: Path, shards: Iterable[dict[str, Tensor]], count: int) -> None:
    file_of_tensor: dict[str, str] = {}
    size = 0
    for number, tensors in enumerate(shards, 1):
        name = _shard_name(number, count)
        _stream_shard(folder / name, tensors, tensors.__getitem__)
        file_of_tensor |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if count > 1:
        _write_index(folder, file_of_tensor, size)


def _stream_shard(path: Path, outline: dict[str, Tensor], read: Callable[[str], Tensor]) -> None:
    names = sorted(outline, key=lambda name: -outline[name].itemsize)  # widest first keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = outline[name]
        start = end
        end = end + tensor.nbytes
        header[name] = {"dtype": SAFETENSORS_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(read(name).cpu().flatten().view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())


def _shard_name(number: int, count: int) -> str:
    return SINGLE_FILE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def _write_index(folder: Path, file_of_tensor: dict[str, str], size: int) -> None:
    index = {"metadata": {"total_size": size}, "weight_map": file_of_tensor}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


def _remove(path: Path) -> None:
    if path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _write_config(folder: Path, source: Model, dtype: torch.dtype, head_bias: bool) -> None:
    """Write the config as both transformers 4 and 5 spell it, or an older reader would take a RoPE base of 10,000."""
    from transformers import AutoConfig

    loaded = AutoConfig.from_pretrained(source.folder)
    config = json.loads(loaded.to_json_string())
    scaling = dict(config["rope_parameters"])
    config["rope_theta"] = scaling.pop("rope_theta")
    config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
    config |= {key: getattr(source.spec, size) for key, size in source.spec.architecture.exported_sizes.items()}
    task = "CausalLM"
    if source.spec.head == "value":  # transformers' classifiers have just this head, named `score`
        task = "TokenClassification" if head_bias else "SequenceClassification"
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        if source.pad_token is not None:
            config["pad_token_id"] = source.pad_token
    config["architectures"] = [f"{source.spec.architecture.name}For{task}"]
    _write_json(folder / "config.json", config)
