"""Find a Hugging Face model by name or folder, and check its files."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from megaflow.checkpoint.manifest import COMPANIONS, MANIFEST, TENSORS, read_manifest, verify
from megaflow.errors import UserError, refuse
from megaflow.models.blocks import EMBEDDING, LM_HEAD, VALUE_HEAD
from megaflow.models.families import FAMILIES
from megaflow.models.spec import Head, ModelSpec, size_faults

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_COMPARED_ROWS = 4096


@dataclass(frozen=True)
class Model:
    """A model on disk, at a path that every node can read."""

    folder: Path  # with config.json and the tokenizer
    spec: ModelSpec
    checkpoint: Path | None = None  # the role folder of a megaflow checkpoint, if the weights are there instead
    pad_token: int | None = None  # a sequence classifier reads the last token that is not this one
    # What a run adds to the folder's files. Its checkpoints and exports carry both.
    chat_template: str | None = None
    turn_ends: tuple[int, ...] = ()  # the tokens with which the chat template ends a turn
    hub_name: str | None = None  # if the folder is the cache's copy of a model on the Hub

    @classmethod
    def find(cls, name: str, head: Head = "language", key: str = "model.path", needs_weights: bool = True) -> "Model":
        """Find and check a model.

        Without `needs_weights`, none are fetched, and those that are here are still checked.
        """
        folder = find_folder(name, key, needs_weights)
        hub_name = None if Path(name).expanduser().is_dir() else name
        checkpoint = None
        try:
            if (folder / MANIFEST).exists() or (folder / TENSORS).exists():
                checkpoint = folder / "actor" if (folder / "actor").is_dir() else folder
                folder = checkpoint / COMPANIONS
                if read_manifest(checkpoint)["head"] == "value" != head:
                    raise UserError("this is a critic's checkpoint or a reward model's, which has no language head")
                if needs_weights:
                    verify(checkpoint)
            pad_token = json.loads((folder / "config.json").read_bytes()).get("pad_token_id")
            model = cls(folder, read_spec(folder, head), checkpoint, pad_token, hub_name=hub_name)
            if not checkpoint and (needs_weights or model.has_weights):
                refuse(list(model._tensor_faults())[:8])
        except (UserError, OSError, ValueError, KeyError, AttributeError) as error:
            raise UserError(f"{key}={name}: {error}") from None
        return model

    @property
    def has_weights(self) -> bool:
        return bool(self.checkpoint) or any(self.folder.glob("*.safetensors"))

    def fetch_code(self) -> None:
        """Fetch the Python files of a model on the Hub, and the vocabularies that such code reads, into its folder."""
        import huggingface_hub

        if self.hub_name:
            huggingface_hub.snapshot_download(
                self.hub_name,
                revision=self.folder.name,  # the cache names the folder by its commit
                allow_patterns=["*.py", "*.model", "*.tiktoken", "*vocab*"],
                ignore_patterns=["*/*"],
            )

    def has_value_head(self) -> bool:
        if self.checkpoint:
            return bool(read_manifest(self.checkpoint)["head"] == "value")
        with ExitStack() as files:
            return VALUE_HEAD.name in self.open_tensors(files)

    def open_tensors(self, files: ExitStack) -> dict[str, Any]:
        """Return each stored tensor by its name, unread. The files stay open for as long as `files` does."""
        stored: dict[str, Any] = {}
        for path in weight_files(self.folder):
            file = files.enter_context(open_weights(path))
            stored |= {tensor: file.get_slice(tensor) for tensor in file.keys()}  # noqa: SIM118
        if EMBEDDING.name not in stored and LM_HEAD.name in stored and self.spec.tied:
            stored[EMBEDDING.name] = stored[LM_HEAD.name]
        return stored

    def _tensor_faults(self) -> Iterator[str]:
        with ExitStack() as files:
            tensors = self.open_tensors(files)
            stored = {name: tuple(tensor.get_shape()) for name, tensor in tensors.items()}
            if self.spec.tied and LM_HEAD.name in tensors and _differ(tensors[LM_HEAD.name], tensors[EMBEDDING.name]):
                yield (
                    f"config.json ties {LM_HEAD.name} to {EMBEDDING.name}, but the stored tensors differ; "
                    "set tie_word_embeddings to false there to use both, as transformers would"
                )
        if LM_HEAD not in self.spec.kinds:
            stored.pop(LM_HEAD.name, None)
        if self.spec.head == "value":
            stored.setdefault(VALUE_HEAD.name, self.spec.shape(VALUE_HEAD))
        yield from tensor_faults(self.spec, stored)


def _differ(one: Any, other: Any) -> bool:
    """Compare two stored matrices a few rows at a time, in the narrower of their types."""
    if one is other:
        return False
    if one.get_shape() != other.get_shape() or not one.get_shape():
        return True
    rows = one.get_shape()[0]
    for start in range(0, rows, _COMPARED_ROWS):
        part = slice(start, min(start + _COMPARED_ROWS, rows))
        narrow, wide = sorted((one[part], other[part]), key=lambda tensor: tensor.itemsize)
        if not narrow.equal(wide.to(narrow.dtype)):
            return True
    return False


def read_spec(folder: Path, head: Head) -> ModelSpec:
    from transformers import AutoConfig

    stored = json.loads((folder / "config.json").read_bytes())
    family = stored.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"the architecture {family} is not supported, only {', '.join(FAMILIES)}")
    refuse(size_faults(stored))
    if stored.get("transformers_weights") not in (None, SINGLE_FILE, INDEX_FILE):
        raise UserError(
            f"config.json names other weights in transformers_weights; only {SINGLE_FILE} or shards are read"
        )
    try:
        config = AutoConfig.from_pretrained(folder)
    except Exception as error:  # its validators raise classes of their own
        raise UserError(f"transformers cannot read its config.json: {' '.join(str(error).split())}") from None
    return ModelSpec.of(config, head)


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
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{folder} has an adapter (adapter_config.json), which would not be applied; "
            "merge it with PEFT's merge_and_unload, or move it away"
        )
    return files


def open_weights(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path.name} is missing, cut off or damaged ({error})") from None


def tensor_faults(spec: ModelSpec, shapes: dict[str, tuple[int, ...]]) -> Iterator[str]:
    """Yield how the stored tensors differ from the architecture's own list."""
    expected = {weight.name: spec.shape(weight.kind) for weight in spec.weights()}
    for name, shape in expected.items():
        if name not in shapes:
            yield f"the tensor {name} is missing"
        elif shapes[name] != shape:
            yield f"the tensor {name} has the shape {shapes[name]}, but config.json implies {shape}"
    for name in shapes:
        if name not in expected and not name.endswith("rotary_emb.inv_freq"):
            yield f"the tensor {name} is unknown in a {spec.family} model"


def find_folder(name: str, key: str, with_weights: bool = True) -> Path:
    import huggingface_hub

    if (path := Path(name).expanduser()).is_dir():
        return path.absolute()
    if name.startswith(("/", ".", "~")) or path.exists():
        raise UserError(f"{key}={name} is not a folder")
    try:
        patterns = ["*.json", "*.txt", "*.jinja", "tokenizer.model", *["model*.safetensors"] * with_weights]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{key}={name} is not a folder, and the Hugging Face Hub did not supply it: {reason}") from None
