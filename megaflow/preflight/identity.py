"""What a run is: its keys, models, data and users' files. Two starts are compared by this, and not by their paths."""

import ast
import dataclasses
import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megaflow.config.keys import KEYS, SOURCES, flatten, is_known
from megaflow.config.saved import saved_values, to_yaml
from megaflow.config.schema import Config, value_of
from megaflow.config.secrets import scrubbed
from megaflow.data.files import files_checksum
from megaflow.models.files import list_tensors, weight_files
from megaflow.models.hub import Model
from megaflow.models.lora import fingerprint
from megaflow.preflight.review import Review
from megaflow.roles.specs import FrozenModel, JudgeEngines, TrainedModel

TRAIN_FILES = "data.train_files"
VAL_FILES = "data.val_files"
# They say where and how a start happens, and are expected to differ from one to the next.
_OF_ONE_START = "trainer.resume_", "trainer.stop_after_step", "trainer.default_local_dir", "trainer.val_only"
_COMPANIONS = "*config.json", "tokenizer*", "special_tokens_map.json", "chat_template.*"
_MOST_VALUES_HASHED = 1 << 28
_MOST_TENSORS_HASHED = 2048

_MOST_BYTES = 1 << 26
_YAML_SUFFIXES = ".yaml", ".yml", ".json"
_OUTPUT_SUFFIXES = ".log", ".out", ".db", ".sqlite", ".sqlite3"  # users' code writes these as it runs
_NAMING_MODULES = "rollout.agent.function", "rollout.agent.environment"
_DOTTED_NAME = re.compile(r"\w+(\.\w+)*[.:]\w+")


@dataclass(frozen=True)
class Identity:
    """Plain JSON values, with no secret among them. What is not known of a start is left out, and is not compared."""

    keys: dict[str, Any]  # as `config.yaml` has them
    hidden: dict[str, str] = field(default_factory=dict)  # a short hash of each value that the environment gave
    weights: dict[str, str] = field(default_factory=dict)  # a hash for each key that names a model or an adapter
    data: dict[str, str] = field(default_factory=dict)  # and for each that names data
    files: dict[str, str] = field(default_factory=dict)  # by the key that names the file, or else by its name
    is_complete: bool = True  # it is not if it was made from a config alone

    @classmethod
    def of_saved_config(cls, text: str) -> "Identity":
        return cls(_as_json(saved_values(text)), is_complete=False)


class Change(NamedTuple):
    subject: str  # a key, or the name of a file that no key names
    words: str
    is_move: bool = False  # the key names the same contents at another path


class FoundFile(NamedTuple):
    label: str  # the key that names it, or else its name as another file has it
    path: Path
    content: bytes
    is_source: bool  # a file that is only an argument to users' code may hold anything, such as credentials


def identity_of(review: Review, files: Iterable[FoundFile]) -> Identity:
    config = review.config
    keys = Identity.of_saved_config(to_yaml(config)).keys
    values = _as_json(_values(config))
    from_environment = [key for key in keys.keys() & values.keys() if "${oc.env:" in str(keys[key])]
    hidden = {key: _short_hash(values[key]) for key in sorted(from_environment)}
    identity = Identity(keys, hidden)
    for file in files:
        identity.files[file.label] = _hash([identity.files.get(file.label, "").encode(), file.content])
    if review.flow and review.inputs:
        for key in filter(None, (TRAIN_FILES, VAL_FILES, review.flow.examples_key)):
            if patterns := value_of(config, key):
                identity.data[key] = files_checksum(key, patterns)
    hashes: dict[Path, str] = {}  # several roles may read one folder
    for key, model in model_keys(review).items():
        if model.has_weights:
            hashes[model.folder] = identity.weights[key] = hashes.get(model.folder) or weights_hash(model)
        identity.files[f"the config or tokenizer of {key}"] = _companions_hash(model.folder)
    for name, role in review.roles.items():
        lora = review.models[name].spec.lora if name in review.models else None
        if isinstance(role, TrainedModel) and lora and lora.folder:
            key = f"{role.lora_key}.adapter_path"
            identity.weights[key] = adapter_hash(lora.folder)
            identity.files[f"the config or tokenizer of {key}"] = _companions_hash(lora.folder)
    return identity


def model_keys(review: Review) -> dict[str, Model]:
    """Return each model by the key that names it."""
    models: dict[str, Model] = {}
    for name, model in review.models.items():
        role = review.roles[name]
        if isinstance(role, FrozenModel):
            models.setdefault(role.own_path_key, model)
        elif isinstance(role, JudgeEngines):
            models["judge.model_path"] = model
    return models


def weights_hash(model: Model) -> str:
    """Hash a model's weights, however its files are cut. Of a large model, the ends of its tensors stand for all."""
    if model.checkpoint:
        return fingerprint(model)
    return _tensors_hash(weight_files(model.folder))


def adapter_hash(folder: Path) -> str:
    return _tensors_hash(sorted(folder.glob("adapter_model*.safetensors")))


def changes_between(before: Identity, now: Identity) -> list[Change]:
    """Return every way in which a start differs from an earlier one."""
    changes = [*_changed_keys(before, now)]
    said = {change.subject for change in changes}
    for key in (key for key in _differing(before.weights, now.weights) if key not in said):
        changes.append(Change(key, f"{key}={now.keys.get(key)} now holds other weights"))
    for key in (key for key in _differing(before.data, now.data) if key not in said):
        changes.append(Change(key, f"the data in {key}={now.keys.get(key)} has changed"))
    for label in (label for label in _differing(before.files, now.files) if label not in said):
        name = f"{label}={now.keys[label]}" if label in now.keys else label
        changes.append(Change(label, f"{name} has been edited"))
    if before.is_complete:
        # A key's own file comes and goes with the key, and a model's with the model.
        names = {label for label in before.files.keys() ^ now.files.keys() if label.endswith(".py")}
        for name in sorted(names - before.keys.keys() - now.keys.keys()):
            changes.append(Change(name, f"{name} is {'now' if name in now.files else 'no longer'} used"))
    return [change._replace(words=scrubbed(change.words)) for change in changes]


def _changed_keys(before: Identity, now: Identity) -> Iterator[Change]:
    for key in now.keys | before.keys:
        old = before.keys.get(key)
        new = now.keys.get(key)
        follows_another = key in SOURCES and (old, new) == (before.keys.get(SOURCES[key]), now.keys.get(SOURCES[key]))
        if key.startswith(_OF_ONE_START) or follows_another:
            continue
        if key not in before.keys or key not in now.keys:
            # Any other key is one that only one of two releases has.
            if any(key.startswith(f"{name}.") for name, declared in KEYS.items() if declared.is_mapping):
                yield Change(key, f"{key}={new} is added" if key in now.keys else f"{key} is removed")
            continue
        if key in now.hidden and (key in before.hidden or old != new):
            if now.hidden[key] == before.hidden.get(key, _short_hash(old)):
                continue
            words = f"{key}={new} has another value"
        elif old in (new, "???"):
            continue
        elif new == "???":  # the earlier value may be a secret too
            words = f"{key} has another value"
        else:
            words = f"{key} from {old} to {new}"
        is_move = _names_same_contents(key, before, now)
        yield Change(key, f"{words}, with the same contents" if is_move else words, is_move)


def _names_same_contents(key: str, before: Identity, now: Identity) -> bool:
    for old, new in (before.weights, now.weights), (before.data, now.data):
        if key in new:
            return old.get(key) == new[key]
    chosen = {str(identity.keys[key]).partition(".py:")[2] for identity in (before, now)}  # of FILE.py:NAME
    return key in now.files and before.files.get(key) == now.files[key] and len(chosen) == 1


def _differing(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name in now if before.get(name, now[name]) != now[name]]


def _tensors_hash(paths: Iterable[Path]) -> str:
    tensors = [tensor for _, tensor in sorted(list_tensors(paths).items())]
    if sum(math.prod(tensor.shape) for tensor in tensors) > _MOST_VALUES_HASHED:
        chosen = tensors[:: math.ceil(len(tensors) / _MOST_TENSORS_HASHED)]
        tensors = [tensor for tensor in chosen if len(tensor.shape) < 2]
        for matrix in (tensor for tensor in chosen if len(tensor.shape) > 1):
            tensors += [matrix.narrow(0, row, 1) for row in (0, matrix.shape[0] - 1)]
    return _hash(tensor.read().float().contiguous().numpy() for tensor in tensors)


def _companions_hash(folder: Path) -> str:
    paths = sorted({path for pattern in _COMPANIONS for path in folder.glob(pattern) if path.is_file()})
    return _hash(path.read_bytes() for path in paths)


def _hash(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _short_hash(value: Any) -> str:
    """Return enough bits to notice a change, and too few to confirm a guess. A new secret is no change."""
    return _hash([ascii(scrubbed(str(value))).encode()])[:4]


def _values(config: Config) -> dict[str, Any]:
    return {key: value for key, value in flatten("", dataclasses.asdict(config)) if is_known(key)}


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=str), parse_constant=str)


def named_files(config: Config) -> list[FoundFile]:
    """Return the users' files that a config's keys name, followed by those that they import or name in turn.

    Nothing is run, so an import inside a function counts too, and the result is the same in every process.
    """
    found = []
    roots = {}  # where each one's imports are looked for
    for key, value in _values(config).items():
        if key.startswith("trainer.") or key.endswith("_files"):
            continue
        for text in _texts(value):
            if (path := _named_file(text, Path())) and path.suffix not in _OUTPUT_SUFFIXES:
                found.append(FoundFile(key, path, path.read_bytes(), key in KEYS or path.suffix == ".py"))
                roots[path] = path.parent
            elif key in _NAMING_MODULES and _DOTTED_NAME.fullmatch(text):
                for path in _module_files(text.replace(":", "."), Path()):
                    found.append(FoundFile(str(path), path, path.read_bytes(), True))
                    roots[path] = Path()
    seen = {file.path.resolve() for file in found}
    for file in found:  # it grows on the way
        for root, path in _files_used_by(file, roots[file.path]):
            if path.resolve() not in seen:
                seen.add(path.resolve())
                roots[path] = root
                found.append(FoundFile(str(path.relative_to(root)), path, path.read_bytes(), path.suffix == ".py"))
    return found


def _files_used_by(file: FoundFile, root: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each file with the folder that it is imported from."""
    if file.path.suffix.lower() == ".py":
        for name in _imported_names(file, root):
            for folder in dict.fromkeys((root, Path())):
                yield from ((folder, path) for path in _module_files(name, folder))
    elif file.is_source and file.path.suffix.lower() in _YAML_SUFFIXES:
        try:
            tree = yaml.safe_load(file.content)
        except (yaml.YAMLError, ValueError, RecursionError):  # its own reader reports that
            return
        for text in _texts(tree):
            if path := _named_file(text, Path()) or _named_file(text, root):
                yield path.parent, path
            elif _DOTTED_NAME.fullmatch(text):
                for folder in Path(), root:
                    yield from ((folder, path) for path in _module_files(text.replace(":", "."), folder))


def _imported_names(file: FoundFile, root: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.content)
    except (SyntaxError, ValueError, RecursionError):  # its own reader reports that
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.path.relative_to(root).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, (*package, node.module, alias.name))) for alias in node.names)


def _module_files(name: str, root: Path) -> Iterator[Path]:
    """Yield the files below `root` that importing a dotted name would run."""
    parts = name.split(".")
    if parts[0] == "megaflow":
        return
    for depth in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:depth])
        yield from filter(_is_readable, (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"))


def _named_file(text: str, folder: Path) -> Path | None:
    """Return the file that a path or `FILE.py:NAME` means, if there is one."""
    for name in text, text.rpartition(":")[0]:
        path = folder / os.path.expanduser(name) if "\0" not in name else folder
        if ("." in name or "/" in name) and _is_readable(path):
            return path
    return None


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and path.stat().st_size <= _MOST_BYTES


def _texts(tree: Any) -> Iterator[str]:
    pending = [tree]
    seen = set()  # YAML's aliases can repeat a list any number of times, or put it inside itself
    for value in pending:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value)
