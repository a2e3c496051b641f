"""Give SGLang a Hugging Face folder for whatever `model.path` names, a checkpoint included."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from megaflow.config.schema.roles import ModelConfig
from megaflow.models.files.reading import ADAPTER_CONFIG, weight_files
from megaflow.models.hub import Model
from megaflow.offline.convert.conversion import convert
from megaflow.offline.convert.sources import find_role
from megaflow.tracking.console import say

_TRAINED_WEIGHTS = "*.distcp", "*.pt", "*.safetensors"


class ReadableModel(NamedTuple):
    model: Model
    files: list[Path]  # of the weights that were named, by which a resumed command knows them again


@contextmanager
def readable_model(keys: ModelConfig, scratch: Path) -> Iterator[ReadableModel]:
    """A checkpoint is converted into a folder under `scratch`, which lasts as long as the block."""
    assert keys.path
    changes = keys.override_config
    named = Path(keys.path).expanduser().absolute()
    role = find_role(named, say) if _may_be_checkpoint(named) else None
    if role is None or not _may_be_checkpoint(role):  # a finished run means its `final/`
        model = Model.find(str(role or keys.path), config_changes=changes)
        yield ReadableModel(model, weight_files(model.folder))
        return
    scratch.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="model-", dir=scratch, ignore_cleanup_errors=True) as folder:
            converted = Path(folder, "converted")
            convert(str(role), converted)
            files = sorted(file for pattern in _TRAINED_WEIGHTS for file in role.rglob(pattern))
            yield ReadableModel(Model.find(str(converted), config_changes=changes), files)
    finally:
        with suppress(OSError):  # it stays if responses are in it
            scratch.rmdir()


def _may_be_checkpoint(path: Path) -> bool:
    is_model = (path / "config.json").exists() or (path / ADAPTER_CONFIG).exists()
    return path.is_dir() and not is_model and any(path.iterdir())
