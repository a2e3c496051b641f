"""Find a Hugging Face model by name or folder, and check its files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from megaflow.checkpoint.manifest import COMPANIONS, LORA, MANIFEST, TENSORS, read_manifest, verify
from megaflow.errors import UserError, refuse
from megaflow.models.blocks import EMBEDDING, LM_HEAD, VALUE_HEAD
from megaflow.models.configs import changed_config, parse_config
from megaflow.models.files import (
    ADAPTER_CONFIG,
    INDEX_FILE,
    SINGLE_FILE,
    Storage,
    Tiled,
    dequantized,
    list_tensors,
    tensor_faults,
    untrained_among,
    weight_files,
)
from megaflow.models.spec import Head, ModelSpec, Weight

# Beside a checkpoint's config, where there is something to keep: what an export needs of the original files.
UNTRAINED_FILE = "untrained.safetensors"
STORAGE_FILE = "storage.json"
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
    storage: Storage = field(default_factory=Storage)  # of the original files, which exports follow
    saved_adapters: Path | None = None  # the role folder of the LoRA checkpoint that it resumes
    config_changes: Mapping[str, Any] = field(default_factory=dict)  # a run's checkpoints and exports have them too

    @classmethod
    def find(
        cls,
        name: str,
        head: Head = "language",
        key: str = "model.path",
        needs_weights: bool = True,
        config_changes: Mapping[str, Any] | None = None,
    ) -> "Model":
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
                if LORA in read_manifest(checkpoint):
                    raise UserError("this checkpoint has only adapters; `megaflow convert` merges them into their base")
                if needs_weights:
                    verify(checkpoint)
            elif (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
                raise UserError(
                    "this is an adapter; give a merged model, such as a run's final/. "
                    "Training can also start from it as model.lora.adapter_path"
                )
            changes = config_changes or {}
            pad_token = changed_config(folder, changes).get("pad_token_id")
            spec = read_spec(folder, head, changes)
            storage = kept_storage(folder, spec)
            model = cls(folder, spec, checkpoint, pad_token, hub_name=hub_name, storage=storage, config_changes=changes)
            if hub_name and needs_weights and not checkpoint and not model.has_weights:
                raise UserError(
                    "the Hub supplied no weights in safetensors. If it cannot be reached from here, run "
                    f"`hf download {name}` where it can. If it has none, save the model with transformers"
                )
            if not checkpoint and (needs_weights or model.has_weights):
                stored = model._stored_tensors()
                model = replace(model, storage=Storage.of(stored, spec).as_published(spec))
                refuse(list(model._tensor_faults(stored))[:8])
        except (UserError, OSError, ValueError, KeyError, AttributeError) as error:
            raise UserError(f"{key}={name}: {error}") from None
        return model

    def resumed_from(self, role_folder: Path) -> "Model":
        """Return the model with what a checkpoint has trained: all weights, or only the adapters."""
        return replace(self, saved_adapters=role_folder) if self.spec.lora else replace(self, checkpoint=role_folder)

    def config(self) -> dict[str, Any]:
        """Return the contents of config.json as this run has them."""
        return changed_config(self.folder, self.config_changes)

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
        return VALUE_HEAD.name in self._stored_tensors()

    def stored_weights(self) -> dict[Weight, Tiled]:
        """Return each weight in the model's files, unread. They may lack a value head."""
        return self.storage.weights_in(self._with_tied_embedding(self._stored_tensors()), self.spec)

    def untrained_tensors(self) -> dict[str, Tiled]:
        """Return the tensors that exports carry unchanged, unread. Those that are stored quantised come in bf16."""
        if (self.folder / UNTRAINED_FILE).exists():
            return list_tensors([self.folder / UNTRAINED_FILE])
        if not self.spec.architecture.untrained or not any(self.folder.glob("model*.safetensors*")):
            return {}
        return untrained_among(self._stored_tensors(torch.bfloat16), self.spec)

    def _stored_tensors(self, dequantized_dtype: torch.dtype = torch.float32) -> dict[str, Tiled]:
        return dequantized(list_tensors(weight_files(self.folder)), self.spec.quantization, dequantized_dtype)

    def _with_tied_embedding(self, stored: dict[str, Tiled]) -> dict[str, Tiled]:
        """A tied matrix may be stored under either of its names."""
        head = stored.get(self.storage.rename(LM_HEAD.name))
        return {self.storage.rename(EMBEDDING.name): head} | stored if head and self.spec.tied else stored

    def _tensor_faults(self, stored: dict[str, Tiled]) -> Iterator[str]:
        spec = self.spec
        untrained = untrained_among(stored, spec)
        stored = {name: tensor for name, tensor in self._with_tied_embedding(stored).items() if name not in untrained}
        head_name = self.storage.rename(LM_HEAD.name)
        embedding_name = self.storage.rename(EMBEDDING.name)
        if spec.tied and head_name in stored and _differ(stored[head_name], stored[embedding_name]):
            yield (
                f"config.json ties {head_name} to {embedding_name}, but the stored tensors differ; "
                "set tie_word_embeddings to false there to use both, as transformers would"
            )
        if LM_HEAD not in spec.kinds:
            stored.pop(head_name, None)
        expected = self.storage.shapes(spec)
        if VALUE_HEAD.name not in stored:
            expected.pop(VALUE_HEAD.name, None)
        yield from tensor_faults(expected, stored, spec.family)


def _differ(one: Tiled, other: Tiled) -> bool:
    """Compare two stored matrices a few rows at a time, in the narrower of their types."""
    if one is other:
        return False
    if one.shape != other.shape or not one.shape:
        return True
    rows = one.shape[0]
    for start in range(0, rows, _COMPARED_ROWS):
        parts = (tensor.narrow(0, start, min(_COMPARED_ROWS, rows - start)).read() for tensor in (one, other))
        narrow, wide = sorted(parts, key=lambda tensor: tensor.itemsize)
        if not narrow.equal(wide.to(narrow.dtype)):
            return True
    return False


def read_spec(folder: Path, head: Head, changes: Mapping[str, Any] | None = None) -> ModelSpec:
    config = parse_config(changed_config(folder, changes or {}))
    if getattr(config, "transformers_weights", None) not in (None, SINGLE_FILE, INDEX_FILE):
        raise UserError(
            f"config.json names other weights in transformers_weights; only {SINGLE_FILE} or shards are read"
        )
    return ModelSpec.of(config, head)


def kept_storage(folder: Path, spec: ModelSpec) -> Storage:
    """Return the form of the original files as a checkpoint has noted it, or else the family's usual one."""
    path = folder / STORAGE_FILE
    return Storage(**json.loads(path.read_bytes())) if path.exists() else Storage().as_published(spec)


def find_folder(name: str, key: str, with_weights: bool = True, also: Sequence[str] = ()) -> Path:
    """Return a folder, or the cache's copy of one on the Hub. The files in `also` are fetched beside a model's."""
    import huggingface_hub

    if (path := Path(name).expanduser()).is_dir():
        return path.absolute()
    if name.startswith(("/", ".", "~")) or path.exists():
        raise UserError(f"{key}={name} is not a folder")
    try:
        patterns = ["*.json", "*.txt", "*.jinja", "tokenizer.model", *also, *["model*.safetensors"] * with_weights]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{key}={name} is not a folder, and the Hugging Face Hub did not supply it: {reason}") from None
