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

    @classmethod
    def find(cls, name: str, head: Head = "language", key: str = "model.path", needs_weights: bool = True) -> "Model":
        """Find and check a model.

        Without `needs_weights`, none are fetched, and those that are here are still checked.
        """
        folder = find_folder(name, key, needs_weights)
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
            model = cls(folder, read_spec(folder, head), checkpoint, pad_token)
            if not checkpoint and (needs_weights or model.has_weights):
                refuse(list(model._tensor_faults())[:8])
        except (UserError, OSError, ValueError, KeyError, AttributeError) as error:
            raise UserError(f"{key}={name}: {error}") from None
        return model

    @property
    def has_weights(self) -> bool:
        return bool(self.checkpoint) or any(self.folder.glob("*.safetensors"))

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
            stored = {name: tuple(tensor.get_shape()) for name, tensor in self.open_tensors(files).items()}
        if LM_HEAD not in self.spec.kinds:
            stored.pop(LM_HEAD.name, None)
        if self.spec.head == "value":
            stored.setdefault(VALUE_HEAD.name, self.spec.shape(VALUE_HEAD))
        return tensor_faults(self.spec, stored)


def read_spec(folder: Path, head: Head) -> ModelSpec:
    from transformers import AutoConfig

    stored = json.loads((folder / "config.json").read_bytes())
    family = stored.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"the architecture {family} is not supported, only {', '.join(FAMILIES)}")
    refuse(size_faults(stored))
    try:
        config = AutoConfig.from_pretrained(folder)
    except Exception as error:  # its validators raise classes of their own
        raise UserError(f"transformers cannot read its config.json: {' '.join(str(error).split())}") from None
    return ModelSpec.of(config, head)


def weight_files(folder: Path) -> list[Path]:
    if (index := folder / INDEX_FILE).exists():
        try:
            return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{index} is damaged") from None
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    raise UserError(f"{folder} has no {SINGLE_FILE}; saving the model with transformers writes one")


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
