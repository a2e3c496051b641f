"""Write a Hugging Face model folder, with its tensors named and stored as in the original."""

import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megaflow.models.configs import parse_config
from megaflow.models.files import DTYPES, INDEX_FILE, SINGLE_FILE, Storage, Tiled
from megaflow.models.hub import STORAGE_FILE, UNTRAINED_FILE, Model
from megaflow.models.spec import Weight
from megaflow.models.tokenizer import correct_tokenizer_class, has_code
from megaflow.weights.slices import held_dtype

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

type Outline = dict[str, Tensor]  # each tensor as a meta tensor
type Part = tuple[str, int | None, Tensor]  # a tensor by its name, or that index of it along its first axis
_COMPANIONS = (
    "*token*",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "generation_config.json",
    "*processor_config.json",
)
_TOKENIZER_CODE = ("*.py", "*.tiktoken")
_NAMED_TEMPLATES = "additional_chat_templates"
# A background save may overlap an export, and transformers' first import fails if two threads make it at once.
_USING_TRANSFORMERS = threading.Lock()


def write_shards(folder: Path, outline: Outline, parts: Iterable[Part]) -> None:
    """Write a model's weights, in one file or in shards with an index."""
    shards: list[Outline] = []
    room = 0
    for name, tensor in outline.items():
        if tensor.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    files = {folder / _shard_name(number, len(shards)): shard for number, shard in enumerate(shards, 1)}
    write_files(files, parts)
    if len(files) > 1:
        file_of_tensor = {name: path.name for path, shard in files.items() for name in shard}
        size = sum(tensor.nbytes for tensor in outline.values())
        index = {"metadata": {"total_size": size}, "weight_map": file_of_tensor}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


def write_files(files: dict[Path, Outline], parts: Iterable[Part]) -> None:
    places = {name: (path, at) for path, outline in files.items() for name, at in _write_header(path, outline).items()}
    unwritten = {name: tensor.nbytes for outline in files.values() for name, tensor in outline.items()}
    for name, index, tensor in parts:
        path, position = places[name]
        with path.open("r+b") as file:
            file.seek(position + (index or 0) * tensor.nbytes)
            file.write(tensor.cpu().flatten().view(DTYPES["U8"]).numpy().data)
        unwritten[name] -= tensor.nbytes
        del tensor  # before the next is read
    if odd := [name for name, left in unwritten.items() if left]:
        raise LookupError(f"{odd[0]} was not written exactly once")
    for path in files:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _write_header(path: Path, outline: Outline) -> dict[str, int]:
    """Start a file, and return the position of each of its tensors."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts = {}
    end = 0
    for name in sorted(outline, key=lambda name: -outline[name].itemsize):  # widest first keeps every tensor aligned
        tensor = outline[name]
        starts[name] = end
        end += tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (starts[name], end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    size = path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: size + start for name, start in starts.items()}


def _shard_name(number: int, count: int) -> str:
    return SINGLE_FILE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def write_model(target: Path, source: Model, dtype: torch.dtype, weights: Iterable[tuple[Weight, Tensor]]) -> None:
    """All but the trained weights comes from `source`. `target` appears whole or not at all."""
    with staged(target) as partial:
        try:
            write_weights(
                partial, source, weights, lambda weight: held_dtype(weight.kind, dtype), source.untrained_tensors()
            )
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


def write_weights(
    folder: Path,
    model: Model,
    weights: Iterable[tuple[Weight, Tensor]],
    dtype_of: Callable[[Weight], torch.dtype],
    untrained: dict[str, Tiled],
) -> None:
    """The weights may come in any order. Only those of unfinished stored tensors are held."""
    spec = model.spec
    slabs = model.storage.slabs(spec)
    slab_of = {weight: slab for slab in slabs for weight in slab.weights}
    dtypes = {slab.name: dtype_of(slab.weights[0]) for slab in slabs}
    shapes = model.storage.shapes(spec)
    outline = {name: torch.empty(shape, dtype=dtypes[name], device="meta") for name, shape in shapes.items()}

    def parts() -> Iterator[Part]:
        waiting: dict[Weight, Tensor] = {}
        for weight, tensor in weights:
            slab = slab_of[weight]
            waiting[weight] = tensor.to(dtypes[slab.name])
            del tensor  # so that none outlives its writing
            if all(section in waiting for section in slab.weights):
                yield slab.name, slab.expert, slab.join(spec, [waiting.pop(section) for section in slab.weights])
        yield from _read_each(untrained)

    write_shards(folder, outline | _outline(untrained), parts())


def write_checkpoint_companions(
    folder: Path, source: Model, dtype: torch.dtype, untrained: dict[str, Tiled] | None = None
) -> None:
    """Write all that makes a checkpoint's weights a model folder again, with no need of the original."""
    write_companions(folder, source, dtype)
    if source.storage != Storage().as_published(source.spec):
        _write_json(folder / STORAGE_FILE, asdict(source.storage))
    if untrained is None:
        untrained = {} if source.spec.lora else source.untrained_tensors()  # adapters need their base anyway
    if untrained:
        write_files({folder / UNTRAINED_FILE: _outline(untrained)}, _read_each(untrained))


def _outline(tensors: dict[str, Tiled]) -> Outline:
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}


def _read_each(tensors: dict[str, Tiled]) -> Iterator[Part]:
    return ((name, None, tensor.read()) for name, tensor in tensors.items())


def write_companions(folder: Path, source: Model, dtype: torch.dtype, head_bias: bool = False) -> None:
    """Write all of a model folder but its weights: config, tokenizer, chat template and generation config."""
    folder.mkdir(exist_ok=True)
    names_code = has_code(source.folder) or "auto_map" in source.config()
    patterns = _COMPANIONS + _TOKENIZER_CODE if names_code else _COMPANIONS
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


def _remove(path: Path) -> None:
    if path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _write_config(folder: Path, source: Model, dtype: torch.dtype, head_bias: bool) -> None:
    architecture = source.spec.architecture
    # Some other families are read by code of their own, which knows only the original's spelling.
    config = _in_both_spellings(source) if architecture.is_llama_like else source.config()
    for part in config, config.get("text_config", {}):
        part.pop("quantization_config", None)
        part["dtype"] = part["torch_dtype"] = str(dtype).removeprefix("torch.")
    has_vision = "text_config" in config
    task = "ConditionalGeneration" if has_vision else "CausalLM"
    name = architecture.name
    if source.spec.head == "value":  # transformers' classifiers have just this head, named `score`
        task = "TokenClassification" if head_bias else "SequenceClassification"
        name = architecture.classifier_name or name
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        if source.pad_token is not None:
            config.get("text_config", config)["pad_token_id"] = source.pad_token
    config["architectures"] = [f"{name}For{task}"]
    _write_json(folder / "config.json", config)


def _in_both_spellings(source: Model) -> dict[str, Any]:
    """Return the config as both transformers 4 and 5 spell it, or an older reader would take a RoPE base of 10,000."""
    config = json.loads(parse_config(source.config()).to_json_string())
    scaling = dict(config["rope_parameters"])
    config["rope_theta"] = scaling.pop("rope_theta")
    config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    return config | {key: source.spec.size(size) for key, size in source.spec.architecture.exported_sizes.items()}
